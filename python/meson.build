py.install_sources(run_command(find_modules, 'python', check: true).stdout().split(), preserve_path: true)
