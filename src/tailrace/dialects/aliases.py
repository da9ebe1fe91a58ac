"""Dialect aliases: the names of other servers' parsers."""

# The tool parsers of vLLM, SGLang, mlx-lm and vllm-mlx.
ALIASES = {
    "apertus": "apertus2509",
    "cohere": "cohere_command3 cohere_command4",
    "deepseek-dsml": "deepseek_v32 deepseek_v4 deepseek_v41 deepseekv32 deepseekv4 deepseekv41 dsml",
    "deepseek-v3": "deepseek deepseek_r1 deepseek_v3 deepseekv3",
    "deepseek-v3.1": "deepseek_v31 deepseekv31",
    "ernie": "ernie45",
    "functionary": "meetkai",
    "functiongemma": "function_gemma",
    "gcml": "gigachat35 gigachat4",
    "glm": "flint glm4 glm45 glm47 laguna ling3 poolside_v1 spark25",
    "granite3": "granite",
    "harmony": "gpt-oss openai",
    "hermes": "granite4 json_tools nous qwen qwen3 qwen3_json ripple trinity",
    "hunyuan": "hunyuan_a13b",
    "hy3": "hy_v3 hy_v4",
    "inkling": "inkling2",
    "internlm2": "internlm interns1",
    "iquest": "iquest_q1",
    "k2-horizon": "k2_horizon",
    "kimi-k2": "kimi kimi_k2 moonshot",
    "kimi-k3": "kimi_k3",
    "llama3-json": "llama llama3 llama3_json llama4 llama4_json",
    "minimax-m2": "minimax minimax_m2",
    "minimax-m3": "minimax_m3",
    "muse": "muse_glimmer muse_spark musespark musespark1x",
    "phi4-mini": "phi4_mini_json",
    "pythonic": "llama4_pythonic",
    "qwen3-coder": "granite_toolcall_parser nanbeige nemotron nemotron3 qwen3.5 qwen3_coder qwen3_xml qwen4 "
    "step step3p5 step5",
    "seed-oss": "seed_oss",
    "solar-open2": "solar_open2",
    "xing4": "xing4_0",
    "zaya": "zaya_xml zyphra_xml",
}

# Their reasoning parsers, and Ollama's parsers. A plugin's dialect may override one of these names.
OVERRIDABLE_ALIASES = {
    "deepseek-dsml": "deepseek-v4 deepseek-v41",
    "deepseek-v3": "cogito deepseek-r1",
    "deepseek-v3.1": "deepseek3",
    "gemma4": "gemma4-no-thinking",
    "glm": "glm-4.7 glm-ocr poolside-v1",
    "harmony": "gpt_oss openai_gptoss",
    "hermes": "holo2 qwen3-thinking qwen3-vl-instruct qwen3-vl-thinking",
    "lfm2": "lfm2-thinking",
    "minimax-m2": "minimax-append-think minimax_m2_append_think",
    "mistral": "ministral",
    "muse": "glimmer",
    "olmo3": "olmo3-think",
    "qwen3-coder": "granite_thinking_parser minicpmv nemotron-3-nano nemotron_3 nemotron_v3 ornith",
}

# These names request detection of the dialect from the model's files.
AUTO_DETECT_NAMES = ("auto", "hf", "response_template")
