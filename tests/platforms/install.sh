#!/usr/bin/env bash
# Installs the x86-64 wheel outside the checkout, where no compiler can be found, and runs the demo, the core tests
# and the steps of docs/guide/deploying.md.
set -euo pipefail
python=$1 project=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
wheel=$(echo "$project"/dist/*manylinux*x86_64.whl)

"$python" -m venv venv
export PATH=$scratch/venv/bin:$PATH
PATH=$scratch/venv/bin pip install --quiet --no-compile --only-binary :all: "$wheel[qnn]" pytest
PATH=$scratch/venv/bin QNN_EXEC_CACHE_LIMIT=0 qnn-exec demo
python -c "import sharedmem; sharedmem.Profile().save('report.html')"
mapfile -t core <"$project/tests/platforms/core.txt"
PYTHONSAFEPATH=1 pytest -q -p no:cacheprovider "${core[@]/#/$project/}"
python "$project/tests/platforms/install_page.py" "$wheel"
