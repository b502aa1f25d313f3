"""Private: the modes in which an optimizer takes each gradient as autograd finishes it."""
