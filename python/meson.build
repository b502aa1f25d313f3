find_modules = '''
import os
for folder, _, names in os.walk("fusestep"):
    print(*(f"{folder}/{name} " for name in sorted(names) if name.endswith((".py", ".typed"))))
'''
modules = run_command(py, '-c', f'import os; os.chdir(os.environ["MESON_SOURCE_ROOT"] + "/python")@find_modules@', check: true)
py.install_sources(modules.stdout().split(), preserve_path: true)
