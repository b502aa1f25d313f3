# The CUDA library's own sources, built for the host over emulator/.
add_languages('cpp', native: false)

emulator_includes = [include_directories('emulator'), includes]
# nvcc assumes as little about aliasing. The pragmas are its own.
emulator_args = common_args + ['-std=gnu++17', '-fno-strict-aliasing', '-Wno-unknown-pragmas']
emulated_kernels = []
foreach name, kernel : cuda_kernels
  emulated_kernels += static_library(
    'emulated_' + name,
    import('fs').copyfile(kernel[0][0], name + '.cc'),
    cpp_args: emulator_args + kernel[1],
    include_directories: emulator_includes,
    gnu_symbol_visibility: 'hidden',
  ).extract_all_objects(recursive: false)
endforeach

libfusestep_cuda_emulated = shared_library(
  'fusestep_cuda_emulated',
  cuda_host_sources,
  files('emulator/contexts.cc', 'emulator/runtime.cc', 'emulator/threads.cc'),
  objects: emulated_kernels,
  c_args: common_args + runtime_args,
  cpp_args: emulator_args,
  link_args: '-Wl,-Bsymbolic',
  include_directories: emulator_includes,
  dependencies: system_deps,
  gnu_symbol_visibility: 'hidden',
)

if get_option('tests')
  cuda_tests = executable(
    'cuda_tests',
    files('../../csrc/cuda/planner.c', '../../csrc/runtime/route.c', '../c/support/main.c'),
    files('device.c', 'test_compact.c', 'test_kernels.c', 'test_planner.c', 'test_queue.c'),
    c_args: '-DEMULATED_LIBRARY="@0@"'.format(libfusestep_cuda_emulated.full_path()),
    include_directories: include_directories('../c'),
    link_with: libfusestep,
    link_depends: libfusestep_cuda_emulated,
    dependencies: [with_support, dependency('dl')],
  )
  test('cuda', cuda_tests, timeout: 0)
endif
