//! Who may ask: whoever has the token, or without one, whoever is on this machine.

use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::http::uri::Authority;
use hyper::{Request, StatusCode, header};
use log::warn;
use subtle::ConstantTimeEq;

use super::reply::Reply;

const MAX_TOKEN_BYTES: usize = 1024;
const TOKEN_BYTES: RangeInclusive<usize> = 16..=MAX_TOKEN_BYTES;

pub enum Access {
    Local,
    Token(Box<Token>),
}

/// All have one size, so comparing two shows neither's length.
pub struct Token([u8; MAX_TOKEN_BYTES]);

impl Token {
    fn new(text: &[u8]) -> Option<Self> {
        let mut padded = [0; MAX_TOKEN_BYTES];
        (TOKEN_BYTES.contains(&text.len()) && text.iter().all(u8::is_ascii_graphic)).then(|| {
            padded[..text.len()].copy_from_slice(text);
            Self(padded)
        })
    }

    fn read(path: &Path) -> Result<Self> {
        let (file, mut text) = (File::open(path)?, Vec::new());
        if file.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o004 != 0) {
            warn!("every user can read the token in {}; run chmod o-r on it", path.display());
        }
        file.take(2 * MAX_TOKEN_BYTES as u64).read_to_end(&mut text)?;
        Self::new(text.trim_ascii()).with_context(|| {
            let (least, most) = TOKEN_BYTES.into_inner();
            format!("a token is one word of {least} to {most} ASCII characters; make one with `openssl rand -hex 32`")
        })
    }

    /// As a bearer token, or as the password of any user.
    fn in_header(value: &str) -> Option<Self> {
        let (scheme, rest) = value.split_once(' ')?;
        if scheme.eq_ignore_ascii_case("bearer") {
            return Self::new(rest.trim().as_bytes());
        }
        let pair = BASE64_STANDARD
            .decode(rest.trim())
            .ok()
            .filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
        Self::new(pair.splitn(2, |&byte| byte == b':').nth(1)?)
    }
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

fn names_this_machine(authority: &[u8]) -> bool {
    Authority::try_from(authority).is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_loopback)
    })
}

impl Access {
    pub fn new(address: SocketAddr, token_file: Option<&Path>) -> Result<Self> {
        let Some(path) = token_file else {
            ensure!(
                is_loopback(address.ip()),
                "other machines can reach {address}; add --token-file, or listen on 127.0.0.1"
            );
            return Ok(Self::Local);
        };
        let token =
            Token::read(path).with_context(|| format!("--token-file {}", path.display()))?;
        Ok(Self::Token(Box::new(token)))
    }

    pub fn check<B>(&self, request: &Request<B>) -> Result<(), Reply> {
        let Self::Token(token) = self else {
            // A page in a browser can have a name of its own resolve to this machine.
            let hosts = request.headers().get_all(header::HOST).into_iter().map(|it| it.as_bytes());
            let mut names = hosts.chain(request.uri().authority().map(|it| it.as_str().as_bytes()));
            return names.all(names_this_machine).then_some(()).ok_or_else(|| {
                let message = "the Host header names another machine; ask for localhost, or start with --token-file";
                Reply::refusal(StatusCode::FORBIDDEN, message)
            });
        };
        let value = request.headers().get(header::AUTHORIZATION);
        let offered = value.and_then(|value| Token::in_header(value.to_str().ok()?));
        offered.is_some_and(|offered| offered.0.ct_eq(&token.0).into()).then_some(()).ok_or_else(
            || {
                let fault = if value.is_some() { "wrong" } else { "missing" };
                let remedy =
                    "send it as `Authorization: Bearer TOKEN`, or as the password of any user";
                Reply::refusal(StatusCode::UNAUTHORIZED, format!("the token is {fault}; {remedy}"))
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admits(access: &Access, name: header::HeaderName, value: &str) -> bool {
        access.check(&Request::builder().header(name, value).body(()).unwrap()).is_ok()
    }

    #[test]
    fn without_a_token_only_names_of_loopback_pass() {
        for host in [
            "localhost",
            "LocalHost:80",
            "127.0.0.1:6464",
            "127.9.9.9",
            "[::1]:1",
            "[::ffff:127.0.0.1]",
        ] {
            assert!(admits(&Access::Local, header::HOST, host), "{host}");
        }
        for host in [
            "",
            "localhost.example",
            "127.0.0.1.example:80",
            "localhost@example",
            "0.0.0.0",
            "[::]",
        ] {
            assert!(!admits(&Access::Local, header::HOST, host), "{host}");
        }
    }

    #[test]
    fn only_the_whole_token_passes() {
        let secret = "0123456789:abcdefg";
        let access = Access::Token(Box::new(Token::new(secret.as_bytes()).unwrap()));
        let basic = |pair: &str| format!("Basic {}", BASE64_STANDARD.encode(pair));
        for value in [
            format!("Bearer {secret}"),
            format!("bearer  {secret}"),
            basic(&format!("me:{secret}")),
        ] {
            assert!(admits(&access, header::AUTHORIZATION, &value), "{value}");
        }
        let wrong = [
            format!("Bearer {}", &secret[..17]),
            format!("Bearer {secret}0"),
            format!("Digest {secret}"),
        ];
        for value in wrong.into_iter().chain([
            basic(secret),
            basic(&format!(":{secret}\0")),
            "Bearer ".into(),
        ]) {
            assert!(!admits(&access, header::AUTHORIZATION, &value), "{value}");
        }
    }
}
