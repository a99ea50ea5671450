# Sourced by the shell scripts. Sets PYTHON and defines the `propme` command.
# Unless PYTHON is set already, it creates .venv in the checkout and installs $PROPME_INSTALL (default ".") there.

_propme_root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

if [[ -z ${PYTHON:-} ]]; then
    PYTHON=$_propme_root/.venv/bin/python
    _propme_install_checksum=$(cd "$_propme_root" && echo "${PROPME_INSTALL:-.}" \
        | cat - requirements.txt constraints.txt pyproject.toml | cksum)
    if ! grep -qsxF "$_propme_install_checksum" "$_propme_root/.venv/installed"; then
        echo "Installing PropMe into $_propme_root/.venv; this takes a few minutes, once." >&2
        [[ -x $PYTHON ]] || python3 -m venv "$_propme_root/.venv"
        (cd "$_propme_root" && "$PYTHON" -m pip install --quiet -c constraints.txt -e "${PROPME_INSTALL:-.}") || exit
        echo "$_propme_install_checksum" >>"$_propme_root/.venv/installed"
    fi
fi
export PYTHON

# The checkout's package takes precedence over any installed copy.
[[ ! -d $_propme_root/propme ]] || export PYTHONPATH=$_propme_root${PYTHONPATH:+:$PYTHONPATH}

propme() { "$PYTHON" -P -m propme "$@"; }
