-- A store at schema version 1, written with the API key "none". Never regenerate it: every release must open it.
BEGIN TRANSACTION;
CREATE TABLE tailrace_conversation_items (
	position INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	history_id TEXT NOT NULL,
	id TEXT NOT NULL,
	body BLOB NOT NULL,
	FOREIGN KEY(history_id) REFERENCES tailrace_histories (id) ON DELETE CASCADE
);
INSERT INTO "tailrace_conversation_items" VALUES(1,'conv_xhUJuxP7X86tbcznKe7L4nCJ','item_f489f5086d9d800e0bcf90e8ff8aab8b',CAST('{"role":"user","content":"Hello","id":"item_f489f5086d9d800e0bcf90e8ff8aab8b"}' AS BLOB));
INSERT INTO "tailrace_conversation_items" VALUES(2,'conv_xhUJuxP7X86tbcznKe7L4nCJ','msg_aGRKnHz8wJ5hCPQSaQDbIZlK',CAST('{"id":"msg_aGRKnHz8wJ5hCPQSaQDbIZlK","status":"completed","type":"message","role":"assistant","content":[{"type":"output_text","text":"Ebb","annotations":[],"logprobs":[]}]}' AS BLOB));
CREATE TABLE tailrace_histories (
	id TEXT NOT NULL,
	owner TEXT NOT NULL,
	used_at DOUBLE NOT NULL,
	size_bytes BIGINT NOT NULL,
	conversation BLOB,
	PRIMARY KEY (id)
);
INSERT INTO "tailrace_histories" VALUES('resp_WT2TWhObHIC3AHElaXAo78gv','22f7dbb7fa4a7e4bdfd2bcb5a10d861cb4f5c1b4265381df9eddcb6a1599610e',1799419728.4489873,4037,NULL);
INSERT INTO "tailrace_histories" VALUES('conv_xhUJuxP7X86tbcznKe7L4nCJ','22f7dbb7fa4a7e4bdfd2bcb5a10d861cb4f5c1b4265381df9eddcb6a1599610e',1799419728.798013,1132,CAST('{"id":"conv_xhUJuxP7X86tbcznKe7L4nCJ","object":"conversation","created_at":1799419728,"metadata":{"port":"Oban"}}' AS BLOB));
INSERT INTO "tailrace_histories" VALUES('resp_NDggvbvQmxYmvrVfEefZHca2','22f7dbb7fa4a7e4bdfd2bcb5a10d861cb4f5c1b4265381df9eddcb6a1599610e',1799419728.798013,1847,NULL);
CREATE TABLE tailrace_output_item_ids (
	id TEXT NOT NULL,
	response_id TEXT NOT NULL,
	PRIMARY KEY (id),
	FOREIGN KEY(response_id) REFERENCES tailrace_responses (id) ON DELETE CASCADE
);
INSERT INTO "tailrace_output_item_ids" VALUES('rs_lc8iJmHorPUxmKk4XiAGUICO','resp_WT2TWhObHIC3AHElaXAo78gv');
INSERT INTO "tailrace_output_item_ids" VALUES('fc_d4JMq2BAzJcZC7lAizzvUb4M','resp_WT2TWhObHIC3AHElaXAo78gv');
INSERT INTO "tailrace_output_item_ids" VALUES('msg_2A2Fd2pnPWGkpvRjxotNnyV9','resp_8aCE3m1gx2g4UhlEd1hYELtT');
INSERT INTO "tailrace_output_item_ids" VALUES('msg_aGRKnHz8wJ5hCPQSaQDbIZlK','resp_NDggvbvQmxYmvrVfEefZHca2');
CREATE TABLE tailrace_responses (
	id TEXT NOT NULL,
	history_id TEXT NOT NULL,
	parent_id TEXT,
	conversation_id TEXT,
	conversation_position BIGINT,
	size_bytes BIGINT NOT NULL,
	output_items BLOB NOT NULL,
	input_items BLOB NOT NULL,
	body BLOB,
	PRIMARY KEY (id),
	FOREIGN KEY(history_id) REFERENCES tailrace_histories (id) ON DELETE CASCADE
);
INSERT INTO "tailrace_responses" VALUES('resp_WT2TWhObHIC3AHElaXAo78gv','resp_WT2TWhObHIC3AHElaXAo78gv',NULL,NULL,NULL,2169,CAST('[{"id":"rs_lc8iJmHorPUxmKk4XiAGUICO","status":"completed","type":"reasoning","summary":[],"content":[{"type":"reasoning_text","text":"Moon"}],"encrypted_content":"dGFpbHJhY2U6TW9vbg=="},{"id":"fc_d4JMq2BAzJcZC7lAizzvUb4M","status":"completed","type":"function_call","call_id":"call_NkL585xb4","name":"tide_table","arguments":"{\"port\": \"Oban\"}"}]' AS BLOB),CAST('[{"role":"user","content":"Marée?"}]' AS BLOB),NULL);
INSERT INTO "tailrace_responses" VALUES('resp_8aCE3m1gx2g4UhlEd1hYELtT','resp_WT2TWhObHIC3AHElaXAo78gv','resp_WT2TWhObHIC3AHElaXAo78gv',NULL,NULL,1612,CAST('[{"id":"msg_2A2Fd2pnPWGkpvRjxotNnyV9","status":"completed","type":"message","role":"assistant","content":[{"type":"output_text","text":"At 06:10.","annotations":[],"logprobs":[]}]}]' AS BLOB),CAST('[{"type":"function_call_output","call_id":"call_NkL585xb4","output":"06:10"}]' AS BLOB),CAST('{"instructions":null,"previous_response_id":"resp_WT2TWhObHIC3AHElaXAo78gv","reasoning":null,"max_output_tokens":null,"max_tool_calls":null,"safety_identifier":null,"prompt_cache_key":null,"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"text":{"format":{"type":"text"}},"temperature":1.0,"top_p":1.0,"presence_penalty":0.0,"frequency_penalty":0.0,"top_logprobs":0,"truncation":"disabled","store":true,"background":false,"service_tier":"default","metadata":{},"id":"resp_8aCE3m1gx2g4UhlEd1hYELtT","object":"response","created_at":1799419728,"completed_at":1799419728,"model":"test","error":null,"incomplete_details":null,"usage":{"input_tokens":90,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":9,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":99},"status":"completed","output":[]}' AS BLOB));
INSERT INTO "tailrace_responses" VALUES('resp_NDggvbvQmxYmvrVfEefZHca2','resp_NDggvbvQmxYmvrVfEefZHca2',NULL,'conv_xhUJuxP7X86tbcznKe7L4nCJ',0,1591,CAST('[{"id":"msg_aGRKnHz8wJ5hCPQSaQDbIZlK","status":"completed","type":"message","role":"assistant","content":[{"type":"output_text","text":"Ebb","annotations":[],"logprobs":[]}]}]' AS BLOB),CAST('[{"role":"user","content":"Hello"}]' AS BLOB),CAST('{"instructions":null,"previous_response_id":null,"reasoning":null,"max_output_tokens":null,"max_tool_calls":null,"safety_identifier":null,"prompt_cache_key":null,"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"text":{"format":{"type":"text"}},"temperature":1.0,"top_p":1.0,"presence_penalty":0.0,"frequency_penalty":0.0,"top_logprobs":0,"truncation":"disabled","store":true,"background":false,"service_tier":"default","metadata":{},"conversation":{"id":"conv_xhUJuxP7X86tbcznKe7L4nCJ"},"id":"resp_NDggvbvQmxYmvrVfEefZHca2","object":"response","created_at":1799419728,"completed_at":1799419728,"model":"test","error":null,"incomplete_details":null,"usage":{"input_tokens":30,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":3,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":33},"status":"completed","output":[]}' AS BLOB));
CREATE TABLE tailrace_schema_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT tailrace_schema_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "tailrace_schema_version" VALUES('1');
CREATE TABLE tailrace_usage (
	id INTEGER NOT NULL,
	size_bytes BIGINT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "tailrace_usage" VALUES(1,7016);
CREATE INDEX ix_tailrace_histories_used_at ON tailrace_histories (used_at);
CREATE INDEX ix_tailrace_responses_parent_id ON tailrace_responses (parent_id);
CREATE INDEX ix_tailrace_responses_history_id ON tailrace_responses (history_id);
CREATE INDEX ix_tailrace_output_item_ids_response_id ON tailrace_output_item_ids (response_id);
CREATE INDEX ix_tailrace_conversation_items_id ON tailrace_conversation_items (id);
CREATE INDEX ix_tailrace_conversation_items_history_id ON tailrace_conversation_items (history_id);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('tailrace_conversation_items',2);
COMMIT;
