"""The vLLM plugin: `VLLM_PLUGINS=tailrace vllm serve MODEL` serves tailrace's three APIs on vLLM's port.

    vLLM's middleware -> routes -> tailrace's App -> RawBackend -> engine -> vLLM's EngineClient

`plugin` has the two entry points, `options` parses tailrace's settings, `loader` builds the model from vLLM's
arguments, and `routes` mounts the app. vLLM is not a dependency and its interface changes, so its objects are `Any`.
"""
