//! Reads a conversation from a table's cells, in the forms that chat data sets have.
//!
//! Messages may have `role` and `content`, or ShareGPT's `from` and `value`. They end up as
//! Transformers hands them to a template.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

pub(in crate::text) type Message = Map<String, Value>;

const ASSISTANT: &str = "assistant";
const GEMINI_ASSISTANT: &str = "model";
/// ShareGPT's speakers, and the roles that templates know them by.
const SPEAKERS: [(&str, &str); 13] = [
    ("system", "system"),
    ("developer", "developer"),
    ("human", "user"),
    ("user", "user"),
    ("gpt", ASSISTANT),
    ("chatgpt", ASSISTANT),
    ("bing", ASSISTANT),
    ("bard", ASSISTANT),
    (ASSISTANT, ASSISTANT),
    (FUNCTION_CALL, ASSISTANT),
    ("observation", "tool"),
    ("function_response", "tool"),
    ("tool", "tool"),
];
/// The ShareGPT speaker whose value is a tool call as JSON.
const FUNCTION_CALL: &str = "function_call";
/// The names under which a message may hold its reasoning. The first that it has counts.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// Where other tools keep a message's text or call, such as Gemini and OpenAI's older format.
const UNUSUAL_BODIES: [&str; 6] = ["value", "text", "message", "parts", "function_call", "refusal"];
/// Arguments of `apply_chat_template` that are whaam's to choose.
const RESERVED_VARIABLES: [&str; 4] =
    ["messages", "chat_template", "add_generation_prompt", "continue_final_message"];
const EXPECTED_MESSAGES: &str = "expected a JSON list of messages, each with a role and content";

/// All that one row gives a chat template.
pub(in crate::text) struct Conversation {
    pub messages: Vec<Message>,
    /// How many of the messages are a prompt, of which nothing is learnt.
    pub prompt_len: usize,
    /// A list of objects, or why the cell is none.
    pub tools: Option<Result<Value, String>>,
    pub documents: Option<Result<Value, String>>,
    /// Further variables of the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

/// The cells beside the messages that a template is given. Any of them may be blank.
pub(in crate::text) struct ExtraCells<'a> {
    pub tools: &'a str,
    pub documents: &'a str,
    pub variables: &'a str,
}

impl Conversation {
    pub fn new(
        mut messages: Vec<Message>,
        prompt_len: usize,
        cells: &ExtraCells<'_>,
    ) -> Result<Self, String> {
        if messages.is_empty() {
            return Err("the list of messages is empty".into());
        }
        let mut tools = parse_objects("tools", cells.tools);
        let mut documents = parse_objects("documents", cells.documents);

        // Arrow gives each object in a column the keys of all others, as nulls. A null argument of
        // a tool call may be meant, so it goes only if other nulls show that this has happened.
        let is_filled_by_arrow = messages.iter().any(has_filled_field)
            || matches!(&tools, Some(Ok(tools)) if has_filled_schema(tools));
        let depth = if is_filled_by_arrow { usize::MAX } else { 1 };
        for message in &mut messages {
            message.retain(|_, field| !field.is_null());
            for name in ["content", "tool_calls"] {
                if let Some(field @ Value::Array(_)) = message.get_mut(name) {
                    drop_nulls(field, depth);
                }
            }
            alias_reasoning(message);
        }
        if is_filled_by_arrow && let Some(Ok(tools)) = &mut tools {
            drop_nulls(tools, depth);
        }
        if let Some(Ok(documents)) = &mut documents {
            drop_nulls(documents, depth);
        }
        let variables = parse_variables(cells.variables)?;
        Ok(Self { messages, prompt_len, tools, documents, variables })
    }

    /// The positions of the assistant's messages after the prompt.
    pub fn answers(&self) -> impl DoubleEndedIterator<Item = usize> {
        (self.prompt_len..self.messages.len()).filter(|&turn| is_answer(&self.messages[turn]))
    }

    /// The positions of those answers that are only context. They have OpenAI's `"weight": 0`, or
    /// ms-swift's `"loss": false`.
    pub fn weightless_answers(&self) -> Result<BTreeSet<usize>, String> {
        let mut weightless = BTreeSet::new();
        for turn in self.answers() {
            let message = &self.messages[turn];
            let Some(weight) = message.get("weight").or(message.get("loss")) else { continue };
            if *weight == 0.0 || *weight == false {
                weightless.insert(turn);
            } else if *weight != 1.0 && *weight != true {
                return Err(format!(
                    "message {} has the weight {weight}; expected 1 to learn it, or 0 not to",
                    turn + 1
                ));
            }
        }
        Ok(weightless)
    }

    /// Fails if a message after the prompt seems to be an answer, but would not be learnt as one.
    pub fn check_roles(&self) -> Result<(), String> {
        for (turn, message) in self.messages.iter().enumerate().skip(self.prompt_len) {
            let role = message.get("role").and_then(Value::as_str).unwrap_or_default();
            let seems_an_answer =
                role_of(role) == Some(ASSISTANT) || role.eq_ignore_ascii_case(GEMINI_ASSISTANT);
            if seems_an_answer && role != ASSISTANT {
                return Err(format!(
                    "message {} has the role '{role}', and only the role 'assistant' is learnt",
                    turn + 1
                ));
            }
        }
        Ok(())
    }

    pub fn ends_with_answer(&self) -> bool {
        self.messages.last().is_some_and(is_answer)
    }

    /// For each answer, a word that any faithful rendering of it holds.
    pub fn answer_words(&self) -> impl Iterator<Item = &str> {
        self.answers().filter_map(|turn| {
            let message = &self.messages[turn];
            let text = match (message.get("tool_calls"), message.get("content")) {
                (Some(Value::Array(calls)), _) if !calls.is_empty() => {
                    calls[0].get("function").unwrap_or(&calls[0]).get("name")?
                }
                (_, Some(Value::Array(parts))) => parts.last()?.get("text")?,
                (_, content) => content?,
            };
            // Templates may cut reasoning out of the content.
            let said = text.as_str()?.rsplit("</think>").next()?;
            said.split(|c: char| !c.is_alphanumeric()).rfind(|word| !word.is_empty())
        })
    }
}

pub(in crate::text) fn is_answer(message: &Message) -> bool {
    has_role(message, ASSISTANT)
}

pub(in crate::text) fn has_role(message: &Message, role: &str) -> bool {
    message.get("role").is_some_and(|found| found == role)
}

/// The field that seems to hold what `message` says, if none of the usual ones does.
pub(super) fn unusual_body(message: &Message) -> Option<&'static str> {
    let has = |name: &str| message.get(name).is_some_and(|field| field != "");
    if has("content") || has("tool_calls") {
        return None;
    }
    UNUSUAL_BODIES.into_iter().find(|name| has(name))
}

pub(in crate::text) fn message(role: &str, content: &str) -> Message {
    Map::from_iter([("role".into(), role.into()), ("content".into(), content.into())])
}

/// Whether `cell` is meant as messages, and is not a text that happens to be JSON.
pub fn holds_messages(cell: &str) -> bool {
    // This is how pandas writes a list into a CSV file. It gets an error, as it is no JSON.
    let python_starts = ["[{'role': ", "[{'content': ", "[{'from': "];
    if python_starts.iter().any(|start| cell.trim_start().starts_with(start)) {
        return true;
    }
    let is_message = |object: &Message| {
        let speaker = object.get("role").or(object.get("from")).and_then(Value::as_str);
        let has_body =
            ["content", "value", "tool_calls"].iter().any(|&key| object.contains_key(key));
        has_body && speaker.and_then(role_of).is_some()
    };
    objects(cell).is_some_and(|objects| objects.iter().any(is_message))
}

/// The messages in `cell`. If it is a plain text, that is the content of one message with this `role`.
pub(in crate::text) fn messages_or_one(cell: &str, role: &str) -> Result<Vec<Message>, String> {
    let as_list = format!("[{cell}]");
    if holds_messages(cell) || parse_messages(cell).is_ok() {
        parse_messages(cell)
    } else if holds_messages(&as_list) {
        parse_messages(&as_list)
    } else {
        Ok(vec![message(role, cell)])
    }
}

/// Reads a cell such as `[{"role": "user", "content": "Hi"}]`.
pub(in crate::text) fn parse_messages(cell: &str) -> Result<Vec<Message>, String> {
    let mut messages = objects(cell).ok_or(EXPECTED_MESSAGES)?;
    for message in &mut messages {
        if !message.get("role").is_some_and(Value::is_string) {
            convert_sharegpt(message)?;
        }
    }
    Ok(messages)
}

/// Reads Alpaca's earlier turns, such as `[["Hi", "Hello"]]`.
pub(in crate::text) fn parse_history(cell: &str) -> Result<Vec<Message>, String> {
    if cell.trim().is_empty() {
        return Ok(Vec::new());
    }
    let pairs: Vec<[String; 2]> = serde_json::from_str(cell)
        .map_err(|_| "'history' must be a JSON list of pairs of an instruction and an output")?;
    let turns = |[asked, said]: &[String; 2]| [message("user", asked), message(ASSISTANT, said)];
    Ok(pairs.iter().flat_map(turns).collect())
}

/// A JSON list of objects. `datasets` stores objects that differ in their keys as JSON texts.
fn objects(cell: &str) -> Option<Vec<Message>> {
    let mut objects = Vec::new();
    for item in serde_json::from_str::<Vec<Value>>(cell).ok()? {
        objects.push(match item {
            Value::Object(object) => object,
            Value::String(text) => serde_json::from_str(&text).ok()?,
            _ => return None,
        });
    }
    Some(objects)
}

/// A blank cell and an empty list both mean that there are none, as they do in TRL.
fn parse_objects(column: &str, cell: &str) -> Option<Result<Value, String>> {
    if matches!(cell.trim(), "" | "null") {
        return None;
    }
    match objects(cell) {
        Some(objects) if objects.is_empty() => None,
        Some(objects) => Some(Ok(objects.into())),
        None => Some(Err(format!("'{column}' must be a JSON list of objects"))),
    }
}

fn parse_variables(cell: &str) -> Result<Map<String, Value>, String> {
    if cell.trim().is_empty() {
        return Ok(Map::new());
    }
    let mut variables: Map<String, Value> =
        serde_json::from_str(cell).map_err(|_| "'chat_template_kwargs' must be a JSON object")?;
    variables.retain(|_, value| !value.is_null());
    match RESERVED_VARIABLES.iter().find(|&&name| variables.contains_key(name)) {
        Some(name) => Err(format!("'chat_template_kwargs' cannot set '{name}'")),
        None => Ok(variables),
    }
}

fn role_of(speaker: &str) -> Option<&'static str> {
    let known = SPEAKERS.iter().find(|(name, _)| name.eq_ignore_ascii_case(speaker));
    known.map(|&(_, role)| role)
}

fn convert_sharegpt(message: &mut Message) -> Result<(), String> {
    let Some(Value::String(speaker)) = message.shift_remove("from") else {
        return Err(EXPECTED_MESSAGES.into());
    };
    let role = role_of(&speaker).ok_or_else(|| {
        format!("a message is from '{speaker}'; expected human, gpt, system, function_call or tool")
    })?;
    let mut content = message.shift_remove("value").ok_or("a message has 'from' but no 'value'")?;

    if speaker.eq_ignore_ascii_case(FUNCTION_CALL) {
        let functions = match content.as_str().map(serde_json::from_str) {
            Some(Ok(Value::Array(functions))) => functions,
            Some(Ok(function @ Value::Object(_))) => vec![function],
            _ => return Err("a function_call must be JSON with a name and arguments".into()),
        };
        let call = |function| json!({"type": "function", "function": function});
        message.insert("tool_calls".into(), functions.into_iter().map(call).collect());
        content = "".into();
    }
    message.insert("role".into(), role.into());
    message.insert("content".into(), content);
    Ok(())
}

/// Whether `message` has a null that nobody would write, such as a user's `tool_calls`.
fn has_filled_field(message: &Message) -> bool {
    !is_answer(message) && message.iter().any(|(key, field)| field.is_null() && key != "content")
}

/// Whether a JSON schema has a null where none is valid.
fn has_filled_schema(schema: &Value) -> bool {
    match schema {
        Value::Array(items) => items.iter().any(has_filled_schema),
        Value::Object(fields) => fields.iter().any(|(key, field)| {
            let holds_data = matches!(key.as_str(), "default" | "const" | "example" | "examples");
            !holds_data && (field.is_null() || has_filled_schema(field))
        }),
        _ => false,
    }
}

/// Removes the null fields of the objects in `value`, through at most `depth` levels of objects.
fn drop_nulls(value: &mut Value, depth: usize) {
    match value {
        Value::Array(items) => {
            for item in items {
                drop_nulls(item, depth);
            }
        }
        Value::Object(fields) if depth > 0 => {
            fields.retain(|_, field| !field.is_null());
            for field in fields.values_mut() {
                drop_nulls(field, depth - 1);
            }
        }
        _ => {}
    }
}

/// Offers the reasoning under both names that templates read.
fn alias_reasoning(message: &mut Message) {
    if let Some(reasoning) = REASONING_FIELDS.iter().find_map(|&name| message.get(name)).cloned() {
        let thinking = message.shift_remove("thinking").unwrap_or_else(|| reasoning.clone());
        message.shift_insert(0, "thinking".into(), thinking);
        message.insert("reasoning_content".into(), reasoning);
    }
}
