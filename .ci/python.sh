# Sourced by the checks that need Python. It puts a virtual environment on PATH, and gives them a folder, $scratch.
# DSCC_VENV names another environment than .tools/venv, for the packages to be installed in.
venv=${DSCC_VENV:-$PWD/.tools/venv}
echo "installing scripts/requirements.txt in $venv"
[[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
"$venv/bin/pip" install --quiet --requirement scripts/requirements.txt
export PATH=$venv/bin:$PATH PYTHONDONTWRITEBYTECODE=1

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
