project(
  'fusestep',
  'c',
  version: '0.1.0',
  meson_version: '>=1.3',
  default_options: ['c_std=gnu11', 'buildtype=release', 'warning_level=2'],
)

assert(host_machine.system() == 'linux', 'fusestep runs on Linux only')

if get_option('python')
  py = import('python').find_installation(pure: false)
  package_dir = py.get_install_dir() / 'fusestep'
  # Lists the modules under a folder of the source; install_subdir would take caches too.
  find_modules = [py, '-c', '''
import os, sys
os.chdir(os.path.join(os.environ["MESON_SOURCE_ROOT"], sys.argv[1]))
for folder, _, names in os.walk("."):
    print(*(os.path.normpath(f"{folder}/{name}") for name in sorted(names) if name.endswith((".py", ".typed"))))
''']
endif

subdir('csrc')
subdir('csrc/cuda')

if get_option('tests')
  subdir('tests/c')
endif

if get_option('emulate_cuda')
  subdir('tests/cuda')
endif

if get_option('python')
  subdir('csrc/hosts/xla')
  subdir('kernels')
  subdir('python')
endif
