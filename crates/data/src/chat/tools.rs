//! Tools and calls of them. Either may be bare, or wrapped as `{"type": "function", "function": ...}`.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use crate::json::{is_blank, parse_if_text, typed};

type Object = Map<String, Value>;

const SCHEMAS: [&str; 3] = ["parameters", "input_schema", "inputSchema"];

/// Parses a list of objects, or one object. Each object, and the list itself, may be JSON text.
pub(crate) fn tools(value: Value) -> Result<Vec<Object>> {
    if is_blank(&value) {
        return Ok(Vec::new());
    }
    match parse_if_text(value)? {
        Value::Array(items) => items.into_iter().map(typed).collect(),
        one => Ok(vec![typed(one)?]),
    }
}

/// Parses tool calls, which are written as [`tools`] are. Each gets a `name` and `arguments`; the arguments
/// stay an object or text.
pub(crate) fn calls(value: Value) -> Result<Vec<Object>> {
    let mut calls = tools(value)?;
    for (call, number) in calls.iter_mut().zip(1..) {
        call.retain(|_, value| !value.is_null());
        let function = function_mut(call);
        ensure!(function.get("name").is_some_and(Value::is_string), "call {number} has no `name`");
        ensure!(
            !function.get("function").is_some_and(Value::is_object),
            "call {number} has a `function` inside its `function`; remove one"
        );
        if function.get("arguments").is_none_or(|arguments| arguments.is_null() || arguments == "") {
            // Llama calls them `parameters`, Anthropic `input`, and LangChain `args`.
            let other = ["parameters", "input", "args"].iter().find_map(|&name| function.shift_remove(name));
            function.insert("arguments".into(), other.unwrap_or_else(|| Object::new().into()));
        }
        // Arguments that were encoded twice are JSON text of JSON text.
        let arguments = &mut function["arguments"];
        if let Some(inner) = arguments.as_str().and_then(|text| serde_json::from_str::<String>(text).ok()) {
            *arguments = inner.into();
        }
    }
    Ok(calls)
}

/// Returns the object that holds the name of a tool or a call.
pub(crate) fn function(item: &Object) -> &Object {
    item.get("function").and_then(Value::as_object).unwrap_or(item)
}

pub(super) fn function_mut(item: &mut Object) -> &mut Object {
    if !item.get("function").is_some_and(Value::is_object) {
        return item;
    }
    item["function"].as_object_mut().expect("it was just seen to be an object")
}

pub(crate) fn wrapped(mut item: Object) -> Object {
    if !item.contains_key("function") {
        let id = item.shift_remove("id").map(|id| ("id".to_owned(), id));
        item.shift_remove("type");
        let rest = [("type".to_owned(), "function".into()), ("function".to_owned(), item.into())];
        return id.into_iter().chain(rest).collect();
    }
    item.entry("type").or_insert("function".into());
    item
}

pub(super) fn unwrapped(mut item: Object) -> Object {
    let Some(Value::Object(mut function)) = item.get_mut("function").map(Value::take) else { return item };
    function.extend(item.shift_remove_entry("id"));
    function
}

/// Puts a tool's parameters under `parameters` as a JSON Schema, where templates look for them. Anthropic and
/// MCP use other keys, tables hold the schema as text, and xLAM lists only its properties.
pub(super) fn standardize_parameters(tool: &mut Object) {
    let function = function_mut(tool);
    if let Some(schema) = SCHEMAS[1..].iter().find_map(|&name| function.shift_remove(name)) {
        function.insert(SCHEMAS[0].into(), schema);
    }
    let Some(schema) = function.get_mut(SCHEMAS[0]) else { return };
    if let Ok(parsed) = parse_if_text(schema.clone()) {
        *schema = parsed;
    }
    if is_flat(schema) {
        *schema = json!({"type": "object", "properties": schema.take()});
    }
}

fn is_flat(schema: &Value) -> bool {
    let is_property = |member: &Value| member["type"].is_string() || member["description"].is_string();
    schema.as_object().is_some_and(|members| !members.is_empty() && members.values().all(is_property))
}

/// The names of a tool's parameters.
pub(super) fn parameters(tool: &Object) -> impl Iterator<Item = &String> {
    let schema = SCHEMAS.iter().find_map(|&name| function(tool).get(name));
    let properties =
        schema.and_then(|schema| if is_flat(schema) { schema } else { &schema["properties"] }.as_object());
    properties.into_iter().flatten().filter(|(_, property)| !property.is_null()).map(|(name, _)| name)
}
