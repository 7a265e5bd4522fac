# shellcheck shell=bash
# What the Python and PyTorch layers share. Source it after tests/layers.sh.

# build_wheel: builds the one abi3 wheel in the dev profile. Sets $wheel, and $tools, an environment with grpcio.
build_wheel() {
    command -v cc >/dev/null || apt_install build-essential
    tools=$(python_env python numpy grpcio grpcio-tools pytest maturin)
    done_installing
    local folder=${cache:?}/wheel
    rm -rf "$folder"
    PATH=$tools/bin:$PATH "$tools/bin/pip" wheel -q --disable-pip-version-check --no-deps --no-build-isolation \
        --config-settings build-args='--profile dev' --wheel-dir "$folder" ./client/python
    wheel=$(echo "$folder"/*.whl)
}

# install_wheel PREFIX
install_wheel() {
    "$1/bin/python" -m pip install -q --disable-pip-version-check --root-user-action ignore \
        --force-reinstall --no-deps "$wheel"
}

# run_pytest PREFIX ARGUMENT...
run_pytest() {
    "$1/bin/python" -m pytest -c tests/python/pytest.ini --rootdir tests "${@:2}"
}
