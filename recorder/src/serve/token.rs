//! The secret token of `--token-file`: reading it, and checking requests against it.

use std::fs::File;
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::StatusCode;
use hyper::header::HeaderValue;
use log::warn;
use subtle::ConstantTimeEq;

use super::reply::Reply;
use crate::text_file;

const MAX_TOKEN_BYTES: usize = 1024;
const TOKEN_BYTES: RangeInclusive<usize> = 16..=MAX_TOKEN_BYTES;
const MAX_FILE_BYTES: usize = 8 << 10;

/// Padded with zeros to a fixed size, so that the time of a comparison reveals no length.
pub struct Token([u8; MAX_TOKEN_BYTES]);

impl Token {
    fn new(text: &[u8]) -> Option<Self> {
        if !TOKEN_BYTES.contains(&text.len()) || !text.iter().all(u8::is_ascii_graphic) {
            return None;
        }
        let mut padded = [0; MAX_TOKEN_BYTES];
        padded[..text.len()].copy_from_slice(text);
        Some(Self(padded))
    }

    pub fn read(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        if file.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o004 != 0) {
            warn!("every user can read the token in {}; run chmod o-r on it", path.display());
        }
        Self::new(text_file::read(file, MAX_FILE_BYTES)?.trim().as_bytes()).with_context(|| {
            let (least, most) = TOKEN_BYTES.into_inner();
            format!(
                "a token is one word of {least} to {most} ASCII characters; make one with \
                 `openssl rand -hex 32`"
            )
        })
    }

    /// Extracts the token from an `Authorization` header: a bearer token, or the password of basic
    /// authentication with any user name.
    fn in_header(value: &str) -> Option<Self> {
        let (scheme, rest) = value.split_once(' ')?;
        if scheme.eq_ignore_ascii_case("bearer") {
            return Self::new(rest.trim().as_bytes());
        }
        if !scheme.eq_ignore_ascii_case("basic") {
            return None;
        }
        let pair = BASE64_STANDARD.decode(rest.trim()).ok()?;
        Self::new(pair.splitn(2, |&byte| byte == b':').nth(1)?)
    }

    /// Checks a request's `Authorization` header, comparing in constant time.
    pub fn check(&self, authorization: Option<&HeaderValue>) -> Result<(), Reply> {
        let offered = authorization.and_then(|value| Self::in_header(value.to_str().ok()?));
        if offered.is_some_and(|offered| offered.0.ct_eq(&self.0).into()) {
            return Ok(());
        }
        let fault = if authorization.is_some() { "wrong" } else { "missing" };
        let remedy = "send it as `Authorization: Bearer TOKEN`, or as the password of any user";
        Err(Reply::error(StatusCode::UNAUTHORIZED, format!("the token is {fault}; {remedy}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_token_passes() {
        let secret = "0123456789:abcdefg";
        let token = Token::new(secret.as_bytes()).unwrap();
        let passes = |value: &str| token.check(Some(&value.parse().unwrap())).is_ok();
        let basic = |pair: &str| format!("Basic {}", BASE64_STANDARD.encode(pair));
        for value in [
            format!("Bearer {secret}"),
            format!("bearer  {secret}"),
            basic(&format!("me:{secret}")),
        ] {
            assert!(passes(&value), "{value}");
        }
        for value in [
            format!("Bearer {}", &secret[..17]),
            format!("Bearer {secret}0"),
            format!("Digest {secret}"),
            basic(secret),
            basic(&format!(":{secret}\0")),
            "Bearer ".into(),
        ] {
            assert!(!passes(&value), "{value}");
        }
    }
}
