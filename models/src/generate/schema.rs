//! Refuses the JSON schemas that `llguidance` would take minutes to compile, or would never finish a value of.

use serde_json::{Map, Value};

/// The time to compile an object grows with the square of its properties, or under `minProperties` with the cube.
const MAX_PROPERTIES_OF_OBJECT: usize = 512;
/// As at OpenAI.
const MAX_PROPERTIES: usize = 5000;

/// The error says what is wrong with the schema.
pub(super) fn check(root: &Value) -> Result<(), String> {
    let properties =
        |value: &Value| value["properties"].as_object().map_or(0, Map::len).max(items(&value["required"]).count());
    let counts: Vec<usize> = descendants(root).into_iter().map(properties).collect();
    if counts.iter().any(|&count| count > MAX_PROPERTIES_OF_OBJECT) || counts.iter().sum::<usize>() > MAX_PROPERTIES {
        let limits = format!("{MAX_PROPERTIES_OF_OBJECT} properties in an object, and {MAX_PROPERTIES} in all");
        return Err(format!("it is too large: it may have {limits}"));
    }
    if has_no_end(root) {
        return Err("every value would have to hold another of its kind, without end".into());
    }
    Ok(())
}

/// Whether the schema's references allow no finite value.
fn has_no_end(root: &Value) -> bool {
    /// Each round shows one more link of a chain of references to be finite. Longer chains get the benefit of doubt.
    const MAX_ROUNDS: usize = 64;
    let mut references: Vec<_> = descendants(root).into_iter().filter_map(|value| value["$ref"].as_str()).collect();
    references.sort_unstable();
    references.dedup();
    let mut endless: Vec<(&str, &Value)> =
        references.into_iter().filter_map(|name| Some((name, root.pointer(name.strip_prefix('#')?)?))).collect();
    for _ in 0..MAX_ROUNDS {
        let still: Vec<_> = endless.iter().copied().filter(|(_, target)| requires_any(target, &endless)).collect();
        if still.len() == endless.len() {
            return requires_any(root, &endless);
        }
        endless = still;
    }
    false
}

/// A value and all that it holds, at any depth.
fn descendants(root: &Value) -> Vec<&Value> {
    let mut found = vec![root];
    let mut next = 0;
    while let Some(&value) = found.get(next) {
        found.extend(items(value).chain(value.as_object().into_iter().flat_map(Map::values)));
        next += 1;
    }
    found
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Whether every value of a schema holds a value of one of the `references`, which are in order.
fn requires_any(schema: &Value, references: &[(&str, &Value)]) -> bool {
    let inner = |schema| requires_any(schema, references);
    let is_listed = |name: &str| references.binary_search_by(|(other, _)| (*other).cmp(name)).is_ok();
    let all_options = |key| items(&schema[key]).next().is_some() && items(&schema[key]).all(inner);
    let mut required = items(&schema["required"]).filter_map(|name| schema["properties"].get(name.as_str()?));
    schema["$ref"].as_str().is_some_and(is_listed)
        || all_options("anyOf")
        || all_options("oneOf")
        || items(&schema["allOf"]).any(inner)
        || schema["type"] == "object" && required.any(inner)
        || schema["type"] == "array" && schema["minItems"].as_u64() > Some(0) && inner(&schema["items"])
}
