//! Makes MiniJinja behave as Jinja does in Python, for which chat templates are written.

use std::fmt;
use std::sync::Arc;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{
    Kwargs, Object, ObjectRepr, Rest, Tuple, ValueKind, ValueOrKwargs, from_args,
};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;
use serde_json::{Map, Value as Json};

use super::tojson::tojson;

/// An environment with the syntax, filters, tests and methods that Transformers offers.
pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(call_method);
    environment.add_function("raise_exception", |why: String| Err::<String, _>(failure(why)));
    environment.add_filter("tojson", tojson);
    environment.add_filter("default", default);
    environment.add_filter("d", default);
    environment.add_filter("indent", indent);
    environment.add_filter("trim", trim);

    // Python's texts and dicts are sequences, and its `None` cannot be iterated.
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Map, Seq, String, Undefined};
        matches!(value.kind(), Seq | String | Map | Undefined)
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("float", |value: &Value| float(value).is_some());
    environment.add_test("number", |value: &Value| {
        minijinja::tests::is_number(value) || float(value).is_some()
    });
    Ok(environment)
}

pub(super) fn failure(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.into())
}

/// What `json.loads` would give.
pub(super) fn value(json: &Json) -> Value {
    match json {
        Json::Null => Value::from(()),
        Json::Bool(truth) => Value::from(*truth),
        Json::String(text) => Value::from(text.as_str()),
        Json::Array(items) => items.iter().map(value).collect(),
        Json::Object(fields) => dict(fields),
        Json::Number(number) => match (number.as_i128(), number.as_f64()) {
            (Some(integer), _) => Value::from(integer),
            (None, Some(float)) if has_exponent(float) => Value::from_object(Scientific(float)),
            (None, float) => Value::from(float),
        },
    }
}

pub(super) fn dict(fields: &Map<String, Json>) -> Value {
    Value::from_pairs(fields.iter().map(|(key, field)| (key.as_str(), value(field))))
}

/// A float that Python prints with an exponent, as in `1e-05`, and MiniJinja would print in full.
struct Scientific(f64);

impl Object for Scientific {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl fmt::Debug for Scientific {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&float_repr(self.0))
    }
}

pub(super) fn float(value: &Value) -> Option<f64> {
    if minijinja::tests::is_float(value) {
        return f64::try_from(value.clone()).ok();
    }
    value.downcast_object_ref::<Scientific>().map(|number| number.0)
}

fn has_exponent(number: f64) -> bool {
    number != 0.0 && !(1e-4..1e16).contains(&number.abs())
}

/// Python's `repr`, whose exponents have a sign and at least two digits.
pub(super) fn float_repr(number: f64) -> String {
    let scientific = format!("{number:e}");
    match scientific.split_once('e') {
        Some((digits, exponent)) if has_exponent(number) => match exponent.strip_prefix('-') {
            Some(exponent) => format!("{digits}e-{exponent:0>2}"),
            None => format!("{digits}e+{exponent:0>2}"),
        },
        _ => format!("{number:?}"),
    }
}

/// A call's arguments by the names of its parameters. Python takes each by position or by name.
pub(super) fn arguments<const N: usize>(
    args: &[Value],
    names: [&str; N],
) -> Result<[Option<Value>; N], Error> {
    let (positional, named): (&[Value], Kwargs) = from_args(args)?;
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut arguments = std::array::from_fn(|position| positional.get(position).cloned());
    for (argument, name) in arguments.iter_mut().zip(names) {
        if named.has(name) {
            *argument = Some(named.get::<Value>(name)?);
        }
    }
    named.assert_all_used()?;
    Ok(arguments)
}

pub(super) fn is_set(flag: Option<Value>) -> bool {
    flag.is_some_and(|flag| flag.is_true())
}

fn default(value: Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let [fallback, boolean] = arguments(&args.into_values(), ["default_value", "boolean"])?;
    if value.is_undefined() || (is_set(boolean) && !value.is_true()) {
        return Ok(fallback.unwrap_or_else(|| Value::from("")));
    }
    Ok(value)
}

/// Unlike MiniJinja's filter, Jinja's keeps a final line break.
fn indent(state: &mut State<'_, '_>, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let args = args.into_values();
    let indented = Value::from_function(minijinja::filters::indent).call(state, &args)?.to_string();
    let has_final_break = args.first().and_then(Value::as_str).is_some_and(|t| t.ends_with('\n'));
    Ok(if has_final_break { indented + "\n" } else { indented })
}

/// Python also counts the four separators of ASCII as spaces.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

fn trim(text: String, characters: Option<&str>) -> String {
    match characters {
        Some(characters) => text.trim_matches(|c| characters.contains(c)).into(),
        None => text.trim_matches(is_space).into(),
    }
}

/// Python's methods: those of `pycompat`, and some that it lacks.
fn call_method(
    state: &mut State<'_, '_>,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, Error> {
    match (value.as_str(), method) {
        (Some(text), "strip") if args.is_empty() => Ok(text.trim_matches(is_space).into()),
        (Some(text), "lstrip") if args.is_empty() => Ok(text.trim_start_matches(is_space).into()),
        (Some(text), "rstrip") if args.is_empty() => Ok(text.trim_end_matches(is_space).into()),
        (Some(_), "split") => {
            let by_position = arguments(args, ["sep", "maxsplit"])?;
            let by_position = by_position.map(|argument| argument.unwrap_or(Value::from(())));
            pycompat::unknown_method_callback(state, value, method, &by_position)
        }
        (Some(text), "removeprefix") => {
            let (prefix,): (&str,) = from_args(args)?;
            Ok(text.strip_prefix(prefix).unwrap_or(text).into())
        }
        (Some(text), "removesuffix") => {
            let (suffix,): (&str,) = from_args(args)?;
            Ok(text.strip_suffix(suffix).unwrap_or(text).into())
        }
        (Some(text), "partition" | "rpartition") => {
            let (separator,): (&str,) = from_args(args)?;
            let is_from_left = method == "partition";
            let halves =
                if is_from_left { text.split_once(separator) } else { text.rsplit_once(separator) };
            let parts = match halves {
                Some((before, after)) => [before, separator, after],
                None if is_from_left => [text, "", ""],
                None => ["", "", text],
            };
            Ok(Tuple::from(parts.map(Value::from)).into())
        }
        (Some(text), "rsplit") => {
            let (separator, most_splits): (&str, Option<usize>) = from_args(args)?;
            let most_parts = most_splits.map_or(usize::MAX, |splits| splits.saturating_add(1));
            let parts: Vec<_> = text.rsplitn(most_parts, separator).collect();
            Ok(parts.into_iter().rev().collect())
        }
        (Some(text), "index") => {
            let (part,): (&str,) = from_args(args)?;
            let start = text.find(part).ok_or_else(|| failure("substring not found"))?;
            Ok(text[..start].chars().count().into())
        }
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (&Value,) = from_args(args)?;
            let position = value.try_iter()?.position(|item| item == *wanted);
            Ok(position.ok_or_else(|| failure("the item is not in the list"))?.into())
        }
        // Templates cannot change a list or a dict, so a copy may be the value itself.
        (None, "copy") if matches!(value.kind(), ValueKind::Seq | ValueKind::Map) => {
            Ok(value.clone())
        }
        _ => pycompat::unknown_method_callback(state, value, method, args),
    }
}
