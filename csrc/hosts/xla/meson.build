# A handler loads on the jaxlib whose header it was built with, and on later ones. Without jaxlib there is none.
find_header = run_command(py, '-c', '''
import importlib.util
spec = importlib.util.find_spec("jaxlib")
print(spec.submodule_search_locations[0] + "/include" if spec else "")
''', check: true)
xla_include = find_header.stdout().strip()

xla_libraries = {}
if xla_include == ''
  warning('jaxlib is not installed, so the XLA handlers of fusestep.jax are left out')
else
  xla_libraries += {'cpu': libfusestep}
  if get_variable('has_cuda', false)
    xla_libraries += {'cuda': libfusestep_cuda}
  endif
endif

foreach platform, library : xla_libraries
  # Ninja would take an absolute path for a file that it cannot make, and be stuck after a failed link.
  library_path = import('fs').relative_to(library.full_path(), meson.global_build_root())
  shared_library(
    f'fusestep_xla_@platform@',
    files('call.c', 'handlers.c', f'@platform@.c') + (platform == 'cpu' ? files('require.c') : []),
    c_args: common_args + ['-isystem', xla_include],
    include_directories: includes,
    # With link_with or install_rpath, building a wheel would need patchelf.
    link_args: [library_path, '-Wl,-rpath,$ORIGIN'],
    link_depends: library,
    dependencies: system_deps,
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: package_dir / 'lib',
  )
endforeach
