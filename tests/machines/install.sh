#!/usr/bin/env bash
# Installs the wheel (built from the sdist) and the last commit, each outside the checkout, and runs the demo.
set -euo pipefail
python=$1 project=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

for source in "$(echo "$project"/dist/*.whl)[qnn]" "qnn-sharedmem[qnn] @ git+file://localhost$project"; do
    echo "installing $source"
    "$python" -m venv --clear venv
    venv/bin/pip install --quiet "$source"
    QNN_EXEC_CACHE_LIMIT=0 venv/bin/qnn-exec demo
    venv/bin/python -c "import sharedmem; sharedmem.Profile().save('report.html')"
done
