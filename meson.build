project(
  'fusestep',
  'c',
  version: '0.1.0',
  meson_version: '>=1.3',
  default_options: ['c_std=gnu11', 'buildtype=release', 'warning_level=2'],
)

if get_option('python')
  py = import('python').find_installation(pure: false)
  package_dir = py.get_install_dir() / 'fusestep'
endif

subdir('csrc')

if get_option('tests')
  subdir('tests/c')
endif

if get_option('python')
  subdir('kernels')
  subdir('python')
endif
