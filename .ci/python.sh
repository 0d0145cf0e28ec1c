# Sourced by the checks that need Python. It puts a virtual environment on PATH, and gives them a folder, $scratch.
# DSCC_VENV names another environment than .tools/venv, for the packages to be installed in.
venv=${DSCC_VENV:-$PWD/.tools/venv}
echo "installing scripts/requirements.txt in $venv"
mkdir -p "$venv"
(
	flock 9 # checks may start at the same time
	[[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
	"$venv/bin/pip" install --quiet --no-compile --requirement scripts/requirements.txt
) 9>"$venv/lock"
# Only the modules that are imported get compiled, and their bytecode stays out of the sources.
export PATH=$venv/bin:$PATH PYTHONPYCACHEPREFIX=$venv/bytecode
unset PYTHONDONTWRITEBYTECODE

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
