//! Access control. With `--token-file`, a client needs the token. Without it, a client must be one
//! of the allowed users of this machine.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use foldhash::HashSet;
use hyper::http::uri::Authority;
use hyper::{Request, StatusCode, header};
use log::warn;
use tokio::sync::Mutex;

use super::members::GroupMembers;
use super::reply::Reply;
use super::token::Token;
use crate::host::sockets::SocketTable;
use crate::host::users;

const MAX_LOGGED_USERS: usize = 32;

pub enum Access {
    Local(LocalUsers),
    Token(Box<Token>),
}

/// The users and groups that get profiles without a token, in addition to the users that
/// [`users::is_trusted`] accepts.
pub struct LocalUsers {
    users: Vec<u32>,
    members: Option<Arc<Mutex<GroupMembers>>>,
    /// The users whose refusal has been logged, so that each is logged only once.
    refused: Mutex<HashSet<u32>>,
}

/// The two addresses of a connection, and the table in which to look up the client socket's owner.
#[derive(Clone, Copy)]
pub struct Connection {
    pub client: SocketAddr,
    pub server: SocketAddr,
    pub sockets: SocketTable,
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

fn is_loopback_host(authority: &[u8]) -> bool {
    Authority::try_from(authority).is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_loopback)
    })
}

fn forbidden(message: impl std::fmt::Display) -> Reply {
    Reply::error(StatusCode::FORBIDDEN, message)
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
        let members = (!groups.is_empty()).then(|| Arc::new(Mutex::new(GroupMembers::new(groups))));
        Ok(Self::Local(LocalUsers { users, members, refused: Mutex::default() }))
    }

    /// The check for every path: the token, or without one, a `Host` that is loopback.
    pub fn check_request<B>(&self, request: &Request<B>) -> Result<(), Reply> {
        if let Self::Token(token) = self {
            return token.check(request.headers().get(header::AUTHORIZATION));
        }
        // Guards against DNS rebinding: a web page can make its own host name resolve to loopback.
        let hosts = request.headers().get_all(header::HOST).into_iter().map(|it| it.as_bytes());
        let mut names = hosts.chain(request.uri().authority().map(|it| it.as_str().as_bytes()));
        if names.all(is_loopback_host) {
            return Ok(());
        }
        Err(forbidden(
            "the Host header does not name loopback; ask for localhost, or start with --token-file",
        ))
    }

    /// The additional check for the paths that reveal something about the sampled processes.
    ///
    /// Returns whether the client may also see labels, which are copied from the memory of processes.
    pub async fn check_client(&self, connection: Connection) -> Result<bool, Reply> {
        match self {
            Self::Local(allowed) => allowed.check(connection).await,
            Self::Token(_) => Ok(true),
        }
    }
}

impl LocalUsers {
    async fn check(&self, connection: Connection) -> Result<bool, Reply> {
        let owner = connection.sockets.owner(connection.client, connection.server);
        let owner = owner.and_then(|owner| owner.ok_or(std::io::ErrorKind::NotFound.into()));
        let owner = owner.map_err(|error| {
            forbidden(format!(
                "the kernel does not say whose connection this is ({error}); start with --token-file"
            ))
        })?;
        if users::is_trusted(owner.user) || self.users.contains(&owner.user) {
            return Ok(users::is_trusted(owner.user));
        }
        if let Some(members) = &self.members {
            let mut members = Arc::clone(members).lock_owned().await;
            if tokio::task::spawn_blocking(move || members.contains(owner)).await.unwrap_or(false) {
                return Ok(false);
            }
        }
        let message = format!(
            "user {0} may not see profiles; ask as root, or start with --allow-user {0}, \
             --allow-group or --token-file",
            owner.user
        );
        // Collectors log only the HTTP status, so log the reason here.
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
