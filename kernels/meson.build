foreach module : run_command(find_modules, 'kernels', check: true).stdout().split()
  if module != 'generate_ffi.py'
    py.install_sources(module, subdir: 'fusestep/kernels', preserve_path: true)
  endif
endforeach

custom_target(
  input: [files('generate_ffi.py'), header, cuda_header, private_headers],
  output: '_ffi.py',
  command: [py, '@INPUT@', '@OUTPUT@'],
  install: true,
  install_dir: package_dir / 'kernels',
  install_tag: 'python-runtime',
)
