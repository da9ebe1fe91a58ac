"""Recovery from a failed generation, so that a turn ends with valid calls, an answer or an explicit error.

The parser reports a failure, and this package acts on it. It wraps any backend, and sees only events. A turn consists
of one or more attempts, each of which is an ordinary generation:

    attempt 1   Reading it. <tool_call>{"name": "open_file", ...      the text is sent, and the call is withheld
    feedback    open_file is not an available tool. ...               appended to the conversation, and never sent
    attempt 2   Sorry. <tool_call>{"name": "read", ...                the call is sent, and the apology is not

    reply_filter   decides which events of an attempt are sent, and finds its failure
    arguments      validates a call's arguments, and converts values of the wrong type
    reasoning      detects reasoning that repeats itself, or that would leave no tokens for an answer
    policy         lists the failures, and the actions to try for each
    retries        chooses the action, and tracks the retry limit and the token limit
    feedback       builds the request that tells the model of its error
    placeholder    stands in for a call that cannot be sent, so that the agent continues and tells the model
    chat_chunks    rewrites a proxied Chat stream to match the events that are sent
    generation     runs the attempts, and ends the turn if all of them fail

Nothing that was sent is taken back, and no decision depends on whether the client streams.
"""
