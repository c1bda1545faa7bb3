//! An error of `/flamegraph` as a page, with the request's parameters to correct.

use super::reply::Reply;
use crate::text::{Markup, printable};

const HEAD: &str = r#"<!doctype html>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>recorder</title>
<style>:root { color-scheme: light dark; font: 13px system-ui, sans-serif; } pre { white-space: pre-wrap; }</style>
"#;

/// An empty field is left out of the next request.
const FORM: &str =
    r#"<form onsubmit="this.querySelectorAll('input').forEach(it => it.value || (it.name = ''))">"#;

pub fn wrap(error: Reply, query: &str) -> Reply {
    let field = |(key, value): (std::borrow::Cow<str>, std::borrow::Cow<str>)| {
        let [key, value] =
            [&key, &value].map(|text| Markup(&printable(text.as_bytes())).to_string());
        format!("<p><label>{key} <input name=\"{key}\" value=\"{value}\" size=\"40\"></label>\n")
    };
    let fields = String::from_iter(form_urlencoded::parse(query.as_bytes()).map(field));
    let message = String::from_utf8_lossy(&error.body);
    let page = format!(
        "{HEAD}<pre>{}</pre>\n{FORM}\n{fields}<p><button>Load</button></form>\n",
        Markup(&message)
    );
    Reply { status: error.status, ..Reply::new("text/html; charset=utf-8", page) }
}
