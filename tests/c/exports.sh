#!/bin/sh
# Usage: exports.sh NM HEADER LIBRARY...
# Each library, shared or static, exports the header's functions and nothing else.
set -eu
nm=$1
declared=$(sed -n 's/^FUSESTEP_API .*[ *]\(fusestep_[a-z0-9_]*\)(.*/\1/p' "$2" | sort)
shift 2
for library; do
    case $library in
        *.a) table=--extern-only ;;
        *) table=--dynamic ;;
    esac
    exported=$("$nm" $table --defined-only "$library" | awk 'NF == 3 { print $3 }' | sort)
    if [ -z "$declared" ] || [ "$exported" != "$declared" ]; then
        printf '%s exports:\n%s\n\ndeclared:\n%s\n' "$library" "$exported" "$declared"
        exit 1
    fi
    echo "ok   only_the_header_s_functions_are_exported from ${library##*/}"
done
