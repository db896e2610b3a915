#!/bin/sh
# Installs the checkout SOURCE with EXTRAS into a new environment at PREFIX. The images are built with this.
set -eu
source=$1 prefix=$2 extras=$3
python3.12 -m venv "$prefix"
"$prefix/bin/pip" install --constraint "$source/constraints.txt" "$source[$extras]"
"$prefix/bin/python" -c 'import tidehorn_build.build, tidehorn_client.gateway.app'
