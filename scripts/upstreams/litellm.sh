#!/usr/bin/env bash
# The LiteLLM proxy, with this checkout's tailrace on its path. Arguments after PORT are passed on to it.
source "$(dirname "$0")/common.sh"

# Its `proxy` extra less the enterprise package, which is not open source, and which the hook does not need.
# The bound on fastapi-sso is dropped, because no release satisfies it.
install() {
    create_venv "$PREFIX"
    install_packages "$PREFIX" litellm==1.117.1
    grep -h "^Requires-Dist:.*extra == 'proxy'" "$PREFIX"/lib/*/site-packages/litellm-1*.dist-info/METADATA |
        sed -E "s/^Requires-Dist: //; s/( ;| and) extra == 'proxy'//; s/^(fastapi-sso).*/\1/" |
        grep -Ev '^litellm-(enterprise|proxy-extras)' >"$PREFIX/proxy.txt"
    install_packages "$PREFIX" --no-deps "$(grep '^litellm-proxy' "$PREFIX/proxy.txt")"
    install_packages "$PREFIX" --requirement <(grep -v '^litellm-proxy' "$PREFIX/proxy.txt")
}

start() {
    export PYTHONPATH=$ROOT/src LITELLM_LOCAL_MODEL_COST_MAP=True LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS=True
    export LITELLM_LOCAL_BLOG_POSTS=True LITELLM_LOCAL_POLICY_TEMPLATES=True LITELLM_LOCAL_AUTOROUTER_PRESETS=True
    export LITELLM_TELEMETRY_DISABLED=true
    exec "$PREFIX/bin/litellm" --host 127.0.0.1 --port "$1" "${@:2}"
}

main "$@"
