support = static_library(
  'support',
  files(
    'support/array.c',
    'support/compact.c',
    'support/formats.c',
    'support/harness.c',
    'support/recipes.c',
    'support/table.c',
    'support/values.c',
  ),
  c_args: common_args,
  include_directories: includes,
)
with_support = declare_dependency(
  link_with: support,
  compile_args: common_args,
  include_directories: includes,
  dependencies: system_deps,
)

abi_tests = executable(
  'abi_tests',
  files(
    'support/main.c',
    'test_accumulate.c',
    'test_casts.c',
    'test_compact.c',
    'test_environment.c',
    'test_errors.c',
    'test_growth.c',
    'test_layouts.c',
    'test_norms.c',
    'test_overlap.c',
    'test_phases.c',
    'test_pool.c',
    'test_scale.c',
    'test_sizes.c',
    'test_slices.c',
    'test_sparse.c',
    'test_step.c',
    'test_threads.c',
    'test_update.c',
  ),
  link_with: libfusestep,
  dependencies: with_support,
)

# These reach functions that the library hides.
internal_tests = executable(
  'internal_tests',
  files('support/main.c', 'test_rules.c', 'test_prefetch.c', 'test_thread_count.c'),
  objects: libfusestep.extract_all_objects(recursive: true),
  dependencies: with_support,
)

executable('digest', 'digest.c', link_with: libfusestep, dependencies: with_support)

static_library(
  'header_alone',
  'header_alone.c',
  c_args: ['-pedantic'],
  include_directories: include_directories('../../csrc/include'),
  override_options: ['c_std=c99', 'werror=true'],
)

test('abi', abi_tests, timeout: 0)
test('internal', internal_tests, timeout: 0)
# The Python package's copy of the library also exports that package's private calls.
if not get_option('python')
  test('exports', find_program('exports.sh'), args: [find_program('nm').full_path(), header, libfusestep, libfusestep_static])
endif
