# libfusestep_cuda. nvcc is called directly: Meson's own CUDA support takes longer to probe than this to build.
# Installed in any case: a program that loads the library with dlopen can be built where there is no nvcc.
cuda_header = files('../include/fusestep_cuda.h')
if get_option('python')
  py.install_sources(cuda_header, subdir: 'fusestep/include')
else
  install_headers(cuda_header)
endif

cuda_host_sources = files(
  '../calls/adamw.c',
  '../calls/checks.c',
  '../calls/status.c',
  '../calls/step_check.c',
  '../runtime/job.c',
  '../runtime/lattice.c',
  '../runtime/overlap.c',
  '../runtime/route.c',
  '../runtime/validate.c',
  'adamw.c',
  'calls.c',
  'driver.c',
  'planner.c',
  'staging.c',
  'submit.c',
)
cuda_isa = '-DFS_ISA_HEADER="simd/cuda.h"'
cuda_kernels = {
  'chunk_kernels_f32': [files('chunk_kernels.cu'), [cuda_isa, '-DFS_BITS=32', '-DFS_VARIANT=f32']],
  'chunk_kernels_f64': [files('chunk_kernels.cu'), [cuda_isa, '-DFS_BITS=64', '-DFS_VARIANT=f64']],
  'common_kernels': [files('common_kernels.cu'), [cuda_isa, '-DFS_BITS=32']],
  'row_kernels': [files('row_kernels.cu'), []],
}

cuda_option = get_option('cuda').require(not meson.is_cross_build(), error_message: 'CUDA needs a native build')
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', version: '>=12.0', required: cuda_option)
has_cuda = nvcc.found()

if has_cuda
  # An nvcc that refuses the host's compiler must not cost anyone the CPU library.
  probe = run_command(nvcc, '--verbose', '-E', '-x', 'cu', '/dev/null', '-o', '/dev/null', check: false)
  toolkit_dirs = {'-I': [], '-L': []}
  foreach line : probe.stderr().splitlines()
    if line.startswith('#$ INCLUDES=') or line.startswith('#$ LIBRARIES=')
      foreach word : line.split('"')
        prefix = word.substring(0, 2)
        if prefix in toolkit_dirs
          toolkit_dirs += {prefix: toolkit_dirs[prefix] + word.substring(2)}
        endif
      endforeach
    elif line.startswith('#$ TOP=')
      # Where NVIDIA's wheels have their libraries.
      toolkit_dirs += {'-L': toolkit_dirs['-L'] + (line.substring(7) / 'lib')}
    endif
  endforeach
  cudart = cc.find_library('cudart_static', dirs: toolkit_dirs['-L'], required: false)
  has_cuda = probe.returncode() == 0 and cudart.found()
  if not has_cuda
    reason = probe.returncode() == 0 ? 'libcudart_static.a is missing' : 'nvcc does not work:\n' + probe.stderr()
    cuda_option.require(false, error_message: reason)
    warning('building without CUDA, because', reason)
  endif
endif

if has_cuda
  # The oldest architecture's PTX gives every machine code, and is shipped too, for GPUs that come later.
  known_codes = run_command(nvcc, '--list-gpu-code', check: true).stdout().split()
  codes = []
  foreach code : get_option('gpu_architectures')
    if code in known_codes
      codes += code
    else
      message('this nvcc has no', code, 'so the driver of such a GPU will compile the PTX')
    endif
  endforeach
  nvcc_args = [
    '-gencode=arch=compute_75,code=[@0@]'.format(','.join(codes + 'compute_75')),
    '-Xfatbin=-compress-all',
    # These four keep the arithmetic IEEE, as on the CPU.
    '-fmad=false',
    '-ftz=false',
    '-prec-div=true',
    '-prec-sqrt=true',
    '-std=c++17',
    '-O3',
    '-Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions',
    '-I' + meson.project_source_root() / 'csrc',
    '-I' + meson.project_source_root() / 'csrc/include',
  ]
  if get_option('werror')
    nvcc_args += '-Werror=all-warnings'
  endif
  cuda_objects = []
  foreach name, kernel : cuda_kernels
    cuda_objects += custom_target(
      input: kernel[0],
      output: name + '.o',
      depfile: name + '.d',
      command: [nvcc, nvcc_args, kernel[1], '-MMD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
    )
  endforeach
  toolkit_includes = []
  foreach dir : toolkit_dirs['-I']
    toolkit_includes += '-I' + dir
  endforeach

  libfusestep_cuda = shared_library(
    'fusestep_cuda',
    cuda_host_sources,
    cuda_objects,
    c_args: common_args + runtime_args + toolkit_includes,
    # Its calls to itself must not land in libfusestep, and a graph may call back after a dlclose.
    link_args: [
      '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
      '-Wl,-Bsymbolic',
      '-Wl,-z,nodelete',
    ],
    include_directories: includes,
    dependencies: [cudart, system_deps, cc.find_library('rt'), cc.find_library('stdc++')],
    gnu_symbol_visibility: 'hidden',
    install: true,
    kwargs: get_option('python') ? {'install_dir': package_dir / 'lib'} : {'soversion': '1'},
  )
  if not get_option('python')
    import('pkgconfig').generate(libfusestep_cuda, description: 'Fused optimizer kernels for NVIDIA GPUs')
  endif
endif
