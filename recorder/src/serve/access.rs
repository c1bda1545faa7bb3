//! Who may ask: whoever has the token, or without one, some of this machine's users.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use foldhash::HashSet;
use hyper::http::uri::Authority;
use hyper::{Request, StatusCode, header};
use log::warn;
use tokio::sync::Mutex;

use super::members::Members;
use super::reply::Reply;
use super::token::Token;
use crate::host::sockets::SocketTable;
use crate::host::users;

const MAX_LOGGED_USERS: usize = 32;

pub enum Access {
    Local(LocalUsers),
    Token(Box<Token>),
}

/// Those who get profiles without a token, besides those of [`users::is_trusted`].
pub struct LocalUsers {
    users: Vec<u32>,
    members: Option<Arc<Mutex<Members>>>,
    /// Those whose refusal was logged.
    refused: Mutex<HashSet<u32>>,
}

/// The two ends of a client's connection, and where to look up who owns its end.
#[derive(Clone, Copy)]
pub struct Connection {
    pub client: SocketAddr,
    pub server: SocketAddr,
    pub sockets: SocketTable,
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

fn forbidden(message: impl std::fmt::Display) -> Reply {
    Reply::refusal(StatusCode::FORBIDDEN, message)
}

impl Access {
    pub fn by_token(path: &Path) -> Result<Self> {
        let token =
            Token::read(path).with_context(|| format!("--token-file {}", path.display()))?;
        Ok(Self::Token(Box::new(token)))
    }

    pub fn by_user(address: SocketAddr, users: Vec<u32>, groups: Vec<u32>) -> Result<Self> {
        ensure!(
            is_loopback(address.ip()),
            "other machines can reach {address}; add --token-file, or listen on 127.0.0.1"
        );
        let members = (!groups.is_empty()).then(|| Arc::new(Mutex::new(Members::new(groups))));
        Ok(Self::Local(LocalUsers { users, members, refused: Mutex::default() }))
    }

    /// What every path requires.
    pub fn check_request<B>(&self, request: &Request<B>) -> Result<(), Reply> {
        if let Self::Token(token) = self {
            return token.check(request.headers().get(header::AUTHORIZATION));
        }
        // A page in a browser can have a name of its own resolve to this machine.
        let hosts = request.headers().get_all(header::HOST).into_iter().map(|it| it.as_bytes());
        let mut names = hosts.chain(request.uri().authority().map(|it| it.as_str().as_bytes()));
        if names.all(names_this_machine) {
            return Ok(());
        }
        Err(forbidden(
            "the Host header does not name loopback; ask for localhost, or start with --token-file",
        ))
    }

    /// What the paths that show something of the sampled processes require as well.
    pub async fn check_client(&self, connection: Connection) -> Result<(), Reply> {
        match self {
            Self::Local(allowed) => allowed.check(connection).await,
            Self::Token(_) => Ok(()),
        }
    }
}

impl LocalUsers {
    async fn check(&self, connection: Connection) -> Result<(), Reply> {
        let owner = connection.sockets.owner(connection.client, connection.server);
        let owner = owner.and_then(|owner| owner.ok_or(std::io::ErrorKind::NotFound.into()));
        let owner = owner.map_err(|error| {
            forbidden(format!(
                "the kernel does not say whose connection this is ({error}); start with --token-file"
            ))
        })?;
        if users::is_trusted(owner.user) || self.users.contains(&owner.user) {
            return Ok(());
        }
        if let Some(members) = &self.members {
            let mut members = Arc::clone(members).lock_owned().await;
            if tokio::task::spawn_blocking(move || members.include(owner)).await.unwrap_or(false) {
                return Ok(());
            }
        }
        let message = format!(
            "user {0} may not see profiles; ask as root, or start with --allow-user {0}, \
             --allow-group or --token-file",
            owner.user
        );
        // Collectors log only the status.
        let mut refused = self.refused.lock().await;
        if refused.len() < MAX_LOGGED_USERS && refused.insert(owner.user) {
            warn!("{message}");
        }
        Err(forbidden(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_token_only_names_of_loopback_pass() {
        let access = Access::by_user(([127, 0, 0, 1], 0).into(), Vec::new(), Vec::new()).unwrap();
        let passes = |host: &str| {
            let request = Request::builder().header(header::HOST, host).body(()).unwrap();
            access.check_request(&request).is_ok()
        };
        for host in [
            "localhost",
            "LocalHost:80",
            "127.0.0.1:6464",
            "127.9.9.9",
            "[::1]:1",
            "[::ffff:127.0.0.1]",
        ] {
            assert!(passes(host), "{host}");
        }
        for host in [
            "",
            "localhost.example",
            "127.0.0.1.example:80",
            "localhost@example",
            "0.0.0.0",
            "[::]",
        ] {
            assert!(!passes(host), "{host}");
        }
    }
}
