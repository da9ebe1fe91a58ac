"""For each dialect, the same reply in every variant of its family, taken from the formats and not from our writer.

Each has the reasoning "Why." if the dialect supports it, and calls `tide` with port "Wick" and days 3.
"""

ARGUMENTS = '{"port": "Wick", "days": 3}'
ENVELOPE = f'{{"name": "tide", "arguments": {ARGUMENTS}}}'
THINK = "<think>\nWhy.\n</think>\n\n"
FUNCTION = "<function=tide>\n<parameter=port>\nWick\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>"
INVOKE = (
    '<invoke name="tide">\n<parameter name="port">Wick</parameter>\n<parameter name="days">3</parameter>\n</invoke>'
)
PAIRS = "<arg_key>port</arg_key><arg_value>Wick</arg_value><arg_key>days</arg_key><arg_value>3</arg_value>"
DSML = (
    '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="tide">\n'
    '<｜DSML｜parameter name="port" string="true">Wick</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
)
HY3 = f"<think>Why.</think><tool_calls>\n<tool_call>tide<tool_sep>\n{PAIRS}\n</tool_call>\n</tool_calls>"


def add_tag_prefix(prefix, tags):
    return tags.replace("<", f"<{prefix}").replace(f"<{prefix}/", f"</{prefix}")


SAMPLES = {
    "apertus": [f'<|inner_prefix|>Why.<|inner_suffix|><|tools_prefix|>[{{"tide": {ARGUMENTS}}}]<|tools_suffix|>'],
    "apriel": [f"Here are my reasoning steps:\nWhy.\n[BEGIN FINAL RESPONSE]\n<tool_calls>[{ENVELOPE}]</tool_calls>"],
    "beam": [
        "<|channel|>analysis<|message|>Why.<|end|><|start|>assistant to=tide<|channel|>analysis <|constrain|>xml"
        '<|message|><rfl:parameter name="port">\nWick\n</rfl:parameter><rfl:parameter name="days">\n3\n</rfl:parameter>'
    ],
    "cohere": [
        "<|START_THINKING|>Why.<|END_THINKING|><|START_ACTION|>[\n"
        f'    {{"tool_call_id": "0", "tool_name": "tide", "parameters": {ARGUMENTS}}}\n]<|END_ACTION|>'
    ],
    "command-r": [f'Action: ```json\n[\n    {{"tool_name": "tide", "parameters": {ARGUMENTS}}}\n]\n```'],
    "deepseek-dsml": [
        THINK + DSML,
        THINK + DSML.replace("tool_calls", "function_calls"),
        THINK + DSML.replace("tool_calls", "calls").replace("DSML｜", "DSML｜ "),
    ],
    "deepseek-v3": [
        f"{THINK}<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>tide\n```json\n{ARGUMENTS}\n```"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ],
    "deepseek-v3.1": [
        f"{THINK}<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tide<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ],
    "dots": [f"{THINK}<dots_function_call>\n{body}\n</dots_function_call>" for body in (INVOKE, ENVELOPE)],
    "ergo": ['<ctrl1>Why.<ctrl2><ctrl3>{"name":"tide","arguments":{"port":"Wick","days":3}}<ctrl4>'],
    "ernie": [f"{THINK}<response>\n\n</response>\n\n\n<tool_call>\n{ENVELOPE}\n</tool_call>\n"],
    "ernie55": [f"<ernie:think>Why.</ernie:think><ernie:tool_call>\n{INVOKE}\n</ernie:tool_call>"],
    "functionary": [
        f"<function=tide>{ARGUMENTS}</function>",
        f"<|from|>assistant\n<|recipient|>tide\n<|content|>{ARGUMENTS}",
    ],
    "functionary-v3.2": [f"tide\n{ARGUMENTS}", f"all\n>>>tide\n{ARGUMENTS}"],
    "functiongemma": ["<start_function_call>call:tide{port:<escape>Wick<escape>,days:3}<end_function_call>"],
    "gcml": [THINK + DSML.replace("DSML", "GCML")],
    "gemma4": ['<|channel>thought\nWhy.\n<channel|><|tool_call>call:tide{port:<|"|>Wick<|"|>,days:3}<tool_call|>'],
    "gigachat3": [f"<|function_call|>{ENVELOPE}", f"<|message_sep|>\n\nfunction call<|role_sep|>\n{ENVELOPE}"],
    "glm": [
        f"<think>Why.</think><tool_call>tide{PAIRS}</tool_call>",
        "\n<think>Why.</think>\n<tool_call>tide\n" + PAIRS.replace("><", ">\n<") + "\n</tool_call>",
    ],
    "granite-20b-fc": [f"<function_call> {ENVELOPE}\n"],
    "granite3": [
        f"<think>Why.</think><|tool_call|>[{ENVELOPE}]",
        f"Here's my thought process: Why.\nHere is my response: <tool_call> [{ENVELOPE}]",
    ],
    "harmony": [
        f"<|channel|>analysis<|message|>Why.<|end|><|start|>assistant{header}<|message|>{ARGUMENTS}"
        for header in (
            " to=functions.tide<|channel|>commentary json",
            "<|channel|>commentary to=functions.tide <|constrain|> json",
            "<|channel|>commentary to=assistant<|channel|>commentary to=functions.tide",
        )
    ],
    "hermes": [f"{THINK}<tool_call>\n{ENVELOPE}\n</tool_call>"],
    "hunyuan": [f"{THINK}<answer>\n<tool_calls>[{ENVELOPE}]</tool_calls>\n</answer>"],
    "hy3": [HY3, HY3.replace(">", ":opensource>"), HY3.replace("<tool_sep>", "").replace(">", ":6124c78e>")],
    "inkling": [
        "<|content_thinking|>Why.<|end_message|><|message_model|>tide<|content_invoke_tool_json|>"
        f'{{"name":"tide","args":{ARGUMENTS}}}<|end_message|>'
    ],
    "internlm2": [f"{THINK}<|action_start|>{gap}<|plugin|>\n{ENVELOPE}<|action_end|>" for gap in ("", " ")],
    "iquest": [f"{THINK}<iquest_tool_call>tide{PAIRS}</iquest_tool_call>"],
    "jamba": [f" <tool_calls>[\n    {ENVELOPE}\n]</tool_calls>"],
    "k2-horizon": [
        add_tag_prefix(
            "ifm|", f"<think_fast>Why.</think_fast><tool_calls>\n<tool_call>{body}\n</tool_call>\n</tool_calls>"
        )
        for body in (f"tide\n{PAIRS}", "tide" + PAIRS.replace("y><", "y><arg_type>any</arg_type><"), ENVELOPE)
    ],
    "kimi-k2": [
        "◁think▷Why.◁/think▷<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:12"
        f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>"
    ],
    "kimi-k3": [
        "<|open|>think<|sep|>Why.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|>"
        '<|open|>tools<|sep|><|open|>call tool="tide" index="1"<|sep|>'
        '<|open|>argument key="port" type="string"<|sep|>Wick<|close|>argument<|sep|>'
        '<|open|>argument key="days" type="number"<|sep|>3<|close|>argument<|sep|>'
        "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>"
    ],
    "lfm2": [f"{THINK}<|tool_call_start|>[tide(port='Wick', days=3)]<|tool_call_end|>"],
    "llama3-json": [
        f'{{"name": "tide", "parameters": {ARGUMENTS}}}',
        f'<|python_tag|>{{"type": "function", "name": "tide", "parameters": {ARGUMENTS}}}',
        '<|python_tag|>tide.call(port="Wick", days=3)',
    ],
    "longcat": [
        add_tag_prefix("longcat_", f"{THINK}<tool_call>{body}\n</tool_call>") for body in (ENVELOPE, f"tide\n{PAIRS}")
    ],
    "mimo": [f"{THINK}<tool_call>{FUNCTION.replace(chr(10), '')}</tool_call>"],
    "minicpm5": [
        f'{THINK}<function name="tide"><param name="port"><![CDATA[Wick]]></param>'
        '<param name="days">3</param></function>'
    ],
    "minimax-m1": [f"{THINK}<tool_calls>\n{ENVELOPE}\n</tool_calls>"],
    "minimax-m2": [f"{THINK}<minimax:tool_call>\n{INVOKE}\n</minimax:tool_call>"],
    "minimax-m3": [
        "<mm:think>Why.</mm:think>"
        + '<tool_call>\n<invoke name="tide"><port>Wick</port><days>3</days></invoke>\n</tool_call>'.replace(
            "<", "]<]minimax[>[<"
        )
    ],
    "mistral": [
        f"[THINK]Why.[/THINK][TOOL_CALLS]tide[ARGS]{ARGUMENTS}",
        f"<think>Why.</think>[TOOL_CALLS]tide[CALL_ID]a1B2c3D4e[ARGS]{ARGUMENTS}",
        f"[THINK]Why.[/THINK][TOOL_CALLS] [{ENVELOPE}]",
    ],
    "muse": [
        " to=self<|message|>Why.<|eom|><|start|>assistant to=tide<|message|>"
        + add_tag_prefix("atem:", f"<function_calls>\n{INVOKE}\n</function_calls>")
    ],
    "nemotron-v2": [f"{THINK}<TOOLCALL>[{ENVELOPE}]</TOOLCALL>"],
    "olmo3": [f'{THINK}<function_calls>tide(port="Wick", days=3)</function_calls>'],
    "phi4-mini": [f" functools[{ENVELOPE}]", f"<|tool_call|>[{ENVELOPE}]<|/tool_call|>"],
    "plamo3": [
        "<begin_think>Why.<end_think><begin_tool_requests><begin_tool_request><begin_tool_name>tide<end_tool_name>"
        "<begin_tool_arguments>%s<end_tool_arguments><end_tool_request><end_tool_requests>".replace(
            "<", "<|plamo:"
        ).replace(">", ":plamo|>")
        % f"<|plamo:constrain|>json<|plamo:msg|>{ARGUMENTS}"
    ],
    "pythonic": ['[tide(port="Wick", days=3)]', '<|python_start|>[tide(port="Wick", days=3)]<|python_end|>'],
    "qwen3-coder": [f"{THINK}<tool_call>\n{FUNCTION}\n</tool_call>"],
    "sarashina": ["<|tool_calls|>[{'name': 'tide', 'arguments': {'port': 'Wick', 'days': 3}}]"],
    "seed-oss": [
        "<seed:think>Why.</seed:think>\n<seed:tool_call>\n<function=tide>\n<parameter=port>Wick</parameter>\n"
        "<parameter=days>3</parameter>\n</function>\n</seed:tool_call>"
    ],
    "solar-open": [
        "<|think|>Why.<|end|><|begin|>assistant<|tool_calls|><|tool_call:begin|>a1B2c3D4e<|tool_call:name|>tide"
        f"<|tool_call:args|>{ARGUMENTS}<|tool_call:end|>"
    ],
    "solar-open2": [
        "<|think:start|>Why.<|think:end|><|tool_call:start|>tide\n<|tool_arg:start|>port<|tool_arg:value|>Wick"
        "<|tool_arg:end|>\n<|tool_arg:start|>days<|tool_arg:value|>3<|tool_arg:end|>\n<|tool_call:end|>"
    ],
    "step3": [
        f"{THINK}<｜tool_calls_begin｜><｜tool_call_begin｜>function<｜tool_sep｜>{add_tag_prefix('steptml:', INVOKE)}"
        "<｜tool_call_end｜><｜tool_calls_end｜>"
    ],
    "xing4": [f"{THINK}<tool_call>{body}</tool_call>" for body in ("tide" + PAIRS.replace("arg_", "param_"), ENVELOPE)],
    "xlam": [f"{THINK}[{ENVELOPE}]", f"{THINK}```json\n[{ENVELOPE}]\n```"],
    "zaya": [f"{THINK}<zyphra_tool_call>\n{FUNCTION}\n</zyphra_tool_call>"],
}
