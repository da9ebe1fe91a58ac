#!/usr/bin/env bash
# Runs a disposable PostgreSQL on loopback, in the foreground, for the tests of the store.
#
#   PGPASSWORD=... postgresql.sh DIRECTORY PORT
#
# An empty DIRECTORY is initialized, with the user "tailrace". The script uses an installed PostgreSQL, or else installs
# conda-forge's into .tools/postgresql. PostgreSQL refuses to run as root, so root runs it as "nobody".
set -euo pipefail
directory=${1:?usage: $0 DIRECTORY PORT} port=${2:?usage: $0 DIRECTORY PORT}
prefix=$(cd "$(dirname "$0")/.." && pwd)/.tools/postgresql

find_initdb() {
    PATH=$prefix/bin:$PATH:$(printf %s: /usr/lib/postgresql/*/bin) command -v initdb
}

if ! find_initdb >/dev/null; then
    command -v micromamba >/dev/null || { echo "$0 needs PostgreSQL, or micromamba to install it." >&2; exit 1; }
    # Parallel test processes may both install it, so each links its own complete copy.
    micromamba create --quiet --yes --prefix "$prefix-$$" --override-channels --channel conda-forge postgresql >&2
    ln -sfn "$prefix-$$" "$prefix"
fi
bin_directory=$(dirname "$(realpath "$(find_initdb)")")

run_as=(env)
if [[ $(id -u) == 0 ]]; then
    chown nobody "$directory"
    run_as=(setpriv --reuid="$(id -u nobody)" --regid="$(id -g nobody)" --clear-groups)
fi
cd "$directory"
if [[ ! -d data ]]; then
    echo "$PGPASSWORD" > password
    chmod 644 password # the directory is private
    "${run_as[@]}" "$bin_directory/initdb" --pgdata data --username tailrace --pwfile password --auth scram-sha-256 \
        --encoding UTF8 --no-locale --no-sync >&2
fi
exec "${run_as[@]}" "$bin_directory/postgres" -D data -h 127.0.0.1 -p "$port" -k '' -c fsync=off -c shared_buffers=16MB
