py.install_sources(
  '__init__.py',
  'library.py',
  'native.py',
  'protocol.py',
  'reference.py',
  'reference_backend.py',
  'tables.py',
  subdir: 'fusestep/kernels',
)

custom_target(
  input: [files('generate_ffi.py'), header],
  output: '_ffi.py',
  command: [py, '@INPUT@', '@OUTPUT@'],
  install: true,
  install_dir: package_dir / 'kernels',
  install_tag: 'python-runtime',
)
