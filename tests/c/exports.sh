#!/bin/sh
# Usage: exports.sh NM LIBRARY HEADER
# The library exports the header's functions and nothing else.
set -eu
exported=$("$1" --dynamic --defined-only --format=posix "$2" | cut -d' ' -f1 | sort)
declared=$(sed -n 's/^FUSESTEP_API .*[ *]\(fusestep_[a-z0-9_]*\)(.*/\1/p' "$3" | sort)
if [ -z "$declared" ] || [ "$exported" != "$declared" ]; then
    printf 'exported:\n%s\n\ndeclared:\n%s\n' "$exported" "$declared"
    exit 1
fi
echo "ok   only_the_header_s_functions_are_exported"
