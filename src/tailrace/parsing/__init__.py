"""The streaming parser: converts raw model text to events. It uses no I/O, clock, randomness or tokenizer.

It keeps two invariants. The events are the same however the text is split into chunks. And a call that is marked
complete is the call that the model intended: if the text is ambiguous, the call is invalid instead.

Each responsibility belongs to one module:

    scanner         alone sees chunk boundaries. It suspends a parser until more text could not change the result.
    *_parser        are sequential coroutines that query the scanner. They report what they parse, and set no policy.
    call_validator  looks ahead of a call's arguments to verify that they ended there.
    call_policy     has the tables that decide whether a call is emitted, deferred, dropped or left as text.
    event_emitter   converts those decisions to events, in input order.

Here is one call in the dialect `qwen3-coder`, and the module that handles each line:

    Checking.         `turn_parser` scans for a marker. Chunks without one are emitted at once:     Text
    <tool_call>       `section_parser` passes the tag to its dispatcher. It is markup only if a call follows.
    <function=tide>   A call header, unless it is literal text, so `body_parser` peeks for a body. There is one.
                      `call_policy` finds the tool offered, and outside reasoning and code:         CallStart, `{`
    <parameter=port>  `tag_parser` parses the key; `type_coercion` takes its type from the schema:  `"port": "`
    Wick              The scanner now scans for any of the dialect's markup:                        `Wick`
    </parameter>      A value could contain this end tag, so `call_validator` looks ahead,
    </function>       past the other end tags,
    </tool_call>      to the end of the turn, which confirms the call:                              `"}`, CallEnd

If the value contained markup, or text followed the end tags, the scanner would buffer the rest of the turn.
`call_boundaries` would then find where the call ends, and `value_boundaries` where each of its values ends.

The other modules support these. `dialect` defines a dialect as data, which `markers`, `compiled_frames` and
`compiled_dialect` compile to `patterns`. `envelope_parser`, `gemma_parser`, `nested_tag_parser`, `literal_parser` and
`string_parser` parse the other body types. `call_builder` accumulates a call, `text_emitter` handles whitespace,
`markdown` tracks code spans, and `offsets` maps events to input ranges.
"""
