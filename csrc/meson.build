cc = meson.get_compiler('c')
includes = include_directories('.', 'include')
header = files('include/fusestep.h')
system_deps = [dependency('threads'), dependency('dl'), cc.find_library('m', required: false)]

# Contracting a*b+c into an FMA would give each instruction set different bits.
common_args = ['-ffp-contract=off', '-fno-fast-math', '-fno-math-errno', '-D_GNU_SOURCE']
# Leaving a struct's optional fields at zero is the convention here.
common_args += '-Wno-missing-field-initializers'
# The static library is made by editing the objects' symbols, which link-time optimization would keep to itself.
if get_option('b_lto') or ' '.join(get_option('c_args')).contains('-flto')
  common_args += '-fno-lto'
endif

isa_args = {'scalar': []}
if host_machine.cpu_family() == 'x86_64'
  isa_args += {
    'avx2': ['-mavx2', '-mfma', '-mf16c'],
    'avx512': ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl'],
  }
elif host_machine.cpu_family() == 'aarch64'
  isa_args += {'neon': []}
endif

kernel_sources = files(
  'cpu/accumulate.c',
  'cpu/cast.c',
  'cpu/clip.c',
  'cpu/combine.c',
  'cpu/kernels.c',
  'cpu/norm.c',
  'cpu/update.c',
)
compact_sources = files('cpu/cast_compact.c', 'cpu/update_compact.c')
kernel_objects = []
runtime_args = ['-DFS_VERSION="@0@"'.format(meson.project_version())]
if get_option('emulate_avx512')
  isa_args += {'avx512': ['-I' + meson.project_source_root() / 'tests/c/simde', '-Wno-psabi']}
  runtime_args += '-DFS_EMULATES_AVX512'
endif
foreach isa, args : isa_args
  runtime_args += '-DFS_HAS_' + isa.to_upper()
  foreach bits : [32, 64]
    variant = f'@isa@_f@bits@'
    kernel_objects += static_library(
      variant,
      kernel_sources + (bits == 32 ? compact_sources : []),
      c_args: common_args + args + [f'-DFS_ISA_HEADER="simd/@isa@.h"', f'-DFS_BITS=@bits@', f'-DFS_VARIANT=@variant@'],
      include_directories: includes,
      gnu_symbol_visibility: 'hidden',
    ).extract_all_objects(recursive: false)
  endforeach
endforeach

# The pool's threads outlive a dlclose, so their code must too.
never_unload = ['-Wl,-z,nodelete']

# What only the Python package uses. Its cffi module declares these headers too.
private_sources = get_option('python') ? files('calls/traced.c', 'hosts/numba/arrays.c') : []
private_headers = files(
  'math/scalars.h',
  'math/kernel.h',
  'math/adamw_scalars.h',
  'runtime/kernel_table.h',
  'runtime/plan.h',
  'calls/slot.h',
  'calls/traced.h',
  'hosts/numba/arrays.h',
  'hosts/python/reader.h',
)

# GCC would clear each row's small structs with `rep stos`, which takes longer to start than a short row to run.
short_row_args = cc.get_supported_arguments('-mstringop-strategy=libcall')

libfusestep = shared_library(
  'fusestep',
  files(
    'calls/accumulate.c',
    'calls/adamw.c',
    'calls/cast.c',
    'calls/checks.c',
    'calls/clip.c',
    'calls/coalesce.c',
    'calls/gather.c',
    'calls/info.c',
    'calls/norm.c',
    'calls/scatter.c',
    'calls/slice_sums.c',
    'calls/status.c',
    'calls/step.c',
    'calls/step_check.c',
    'calls/step_decide.c',
    'calls/step_passes.c',
    'calls/step_sparse.c',
    'runtime/cgroup.c',
    'runtime/chunks.c',
    'runtime/cpus.c',
    'runtime/dispatch.c',
    'runtime/job.c',
    'runtime/lattice.c',
    'runtime/measure.c',
    'runtime/overlap.c',
    'runtime/pass.c',
    'runtime/pool.c',
    'runtime/prefetch.c',
    'runtime/route.c',
    'runtime/stack.c',
    'runtime/thread_count.c',
    'runtime/validate.c',
    'runtime/walk.c',
  ),
  private_sources,
  objects: kernel_objects,
  c_args: common_args + runtime_args + short_row_args,
  link_args: never_unload,
  include_directories: includes,
  dependencies: system_deps,
  gnu_symbol_visibility: 'hidden',
  install: true,
  # A wheel cannot hold the symlink that comes with a versioned name.
  kwargs: get_option('python') ? {'install_dir': package_dir / 'lib'} : {'soversion': '1'},
)

if get_option('python')
  py.install_sources(header, subdir: 'fusestep/include')
  # These are modules, because the reader calls into whichever Python loads it.
  foreach name, sources : {'reader': ['hosts/python/arrays.c', 'hosts/python/reader.c'], 'torch': 'hosts/torch/threads.c'}
    shared_module(
      f'fusestep_@name@',
      sources,
      c_args: '-Wno-missing-field-initializers',
      include_directories: includes,
      gnu_symbol_visibility: 'hidden',
      install: true,
      install_dir: package_dir / 'lib',
    )
  endforeach
else
  install_headers(header)

  # Hidden names in an archive still clash with a host's. Once the objects are merged, they can be made local.
  merged = custom_target(
    input: libfusestep.extract_all_objects(recursive: true),
    output: 'merged.o',
    command: [cc.cmd_array(), '-r', '-nostdlib', '@INPUT@', '-o', '@OUTPUT@'],
  )
  # The compiler knows which objcopy reads its objects, in a cross build too.
  objcopy = run_command(cc.cmd_array(), '-print-prog-name=objcopy', check: true).stdout().strip()
  localized = custom_target(
    input: merged,
    output: 'fusestep.o',
    command: [find_program(objcopy), '--localize-hidden', '@INPUT@', '@OUTPUT@'],
  )
  libfusestep_static = static_library('fusestep', localized, install: true)

  import('pkgconfig').generate(
    libfusestep,
    description: 'Fused optimizer kernels',
    libraries_private: [system_deps, never_unload],
  )
endif
