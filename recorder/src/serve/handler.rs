//! Routes and answers HTTP requests. No request can change the recording.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use hyper::{Method, Request, StatusCode, header};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use super::access::{Access, Connection};
use super::query::{ProfileKind, Query, ServerConfig, TimeRange};
use super::render::RenderJob;
use super::reply::{Reply, TEXT};
use super::{error_page, metrics, targets, times};
use crate::host::clock::Clock;
use crate::output::window::{MAX_SERVICES, Mark, Start, Window};

/// The most profiles that can be pending at once. A collector requests two at a time for each
/// target.
pub const MAX_PROFILES: usize = 512;
const _: () = assert!(MAX_PROFILES > 2 * (MAX_SERVICES + 1));
/// If a request comes within this time after the same query was answered, its profile starts where
/// that profile ended. So consecutive profiles have no gap.
const CONTINUATION_NS: u64 = 100_000_000;
/// How long to wait for the recording to set a mark.
const MARK_TIMEOUT: Duration = Duration::from_secs(10);

const INDEX: &str = "\
/debug/pprof/profile   where the time runs, for pprof
/debug/pprof/offcpu    where threads wait, for pprof
/debug/pprof/heap      what memory is in use, for pprof
/debug/pprof/allocs    who allocates, for pprof
/flamegraph            a page to look at
/targets               each service and container, for HTTP service discovery
/metrics               the ledger and recorder's own cost, for Prometheus

The first five take seconds=N, last=TIME or from=DATE&to=DATE, filter=EXPR and service=NAME.
";

pub struct Handler {
    window: Window,
    access: Access,
    jobs: Sender<RenderJob>,
    /// One permit for each pending profile.
    permits: Semaphore,
    /// The number of replies with each HTTP status.
    replies: RefCell<BTreeMap<u16, u64>>,
    /// The ends of the profiles that were sent within the last [`CONTINUATION_NS`].
    profile_ends: RefCell<Vec<ProfileEnd>>,
}

/// Where a profile ended. The next profile for the same query cannot simply start at the window's
/// latest mark, since that may be the end of another target's profile.
struct ProfileEnd {
    query: Query,
    mark: Mark,
    sent_at: u64,
}

fn now() -> u64 {
    Clock::MONOTONIC.now_ns()
}

impl Handler {
    pub fn new(window: Window, access: Access, jobs: Sender<RenderJob>) -> Self {
        Self {
            window,
            access,
            jobs,
            permits: Semaphore::new(MAX_PROFILES),
            replies: RefCell::default(),
            profile_ends: RefCell::default(),
        }
    }

    /// `starts_waiting` is called if the request is for a profile and has been admitted.
    pub async fn answer<B>(
        &self,
        request: &Request<B>,
        connection: Connection,
        starts_waiting: impl FnOnce(),
    ) -> Reply {
        let reply = self.route(request, connection, starts_waiting).await;
        let mut reply = reply.unwrap_or_else(|refusal| refusal);
        let accepted = request.headers().get(header::ACCEPT);
        if request.uri().path() == "/flamegraph"
            && [StatusCode::BAD_REQUEST, StatusCode::NOT_FOUND].contains(&reply.status)
            && accepted.is_some_and(|types| types.as_bytes().starts_with(b"text/html"))
        {
            reply = error_page::wrap(reply, request.uri().query().unwrap_or_default());
        }
        *self.replies.borrow_mut().entry(reply.status.as_u16()).or_default() += 1;
        reply
    }

    async fn route<B>(
        &self,
        request: &Request<B>,
        connection: Connection,
        starts_waiting: impl FnOnce(),
    ) -> Result<Reply, Reply> {
        self.access.check_request(request)?;
        if request.method() != Method::GET {
            return Err(Reply::error(
                StatusCode::METHOD_NOT_ALLOWED,
                "nothing can be changed from here; use GET",
            ));
        }
        let profile_kind = match request.uri().path() {
            "/debug/pprof/profile" => ProfileKind::OnCpu,
            "/debug/pprof/offcpu" => ProfileKind::OffCpu,
            "/debug/pprof/heap" => ProfileKind::Heap,
            "/debug/pprof/allocs" => ProfileKind::Allocs,
            "/flamegraph" => ProfileKind::FlameGraph,
            "/targets" => {
                self.access.check_client(connection).await?;
                if request.uri().query().is_some_and(|query| !query.is_empty()) {
                    return Err(Reply::bad_request("/targets takes no parameter; drop the query"));
                }
                let services = self.window.contents().services.announce_all();
                return Ok(targets::reply(request, connection, &services));
            }
            "/metrics" => {
                let text = metrics::text(&self.window.contents(), &self.replies.borrow());
                return Ok(Reply::new(metrics::CONTENT_TYPE, text));
            }
            "/" | "/debug/pprof" | "/debug/pprof/" => return Ok(Reply::new(TEXT, INDEX)),
            _ => {
                return Err(Reply::error(
                    StatusCode::NOT_FOUND,
                    format!("there is no such path; these are:\n{INDEX}"),
                ));
            }
        };
        let shows_labels = self.access.check_client(connection).await?;
        let header = &Arc::clone(self.window.contents().header());
        let window_length = self.window.size().length;
        let server = ServerConfig {
            header,
            window_length,
            shows_labels,
            allows_address_filters: matches!(self.access, Access::Token(_)),
        };
        let query = Query::parse(profile_kind, request.uri().query().unwrap_or_default(), &server);
        let query = query.map_err(Reply::bad_request)?;
        let _permit = self.permits.try_acquire().map_err(|_| {
            let message =
                format!("{MAX_PROFILES} profiles are being taken already; try again later");
            Reply::error(StatusCode::TOO_MANY_REQUESTS, message)
        })?;
        starts_waiting();
        self.profile(query).await
    }

    async fn profile(&self, query: Query) -> Result<Reply, Reply> {
        let (start, end) = match query.time_range {
            TimeRange::Next(length) => {
                let start = match self.take_previous_end(&query) {
                    Some(mark) => mark,
                    None => self.mark_at_or_after(now().saturating_sub(CONTINUATION_NS)).await?,
                };
                let due = start.time + length.as_nanos() as u64;
                sleep(Duration::from_nanos(due.saturating_sub(now()))).await;
                (Start::After(start), self.end_of(&query, due).await?)
            }
            TimeRange::All => {
                let end = self.end_of(&query, now()).await?;
                let oldest = end.time.saturating_sub(self.window.size().length.as_nanos() as u64);
                (Start::At(oldest.max(self.window.contents().start())), end)
            }
            TimeRange::Between(from, _) => (Start::At(from), self.end_of(&query, now()).await?),
            TimeRange::Last(length) => {
                let end = self.end_of(&query, now()).await?;
                (Start::At(end.time.saturating_sub(length.as_nanos() as u64)), end)
            }
        };
        let (start, cut) = match query.time_range {
            TimeRange::Between(_, to) => (start, Some(to.unwrap_or(times::rounded(end.time)))),
            // A page has exactly what the dates that it pins would give.
            TimeRange::Next(_) | TimeRange::Last(_)
                if query.profile_kind == ProfileKind::FlameGraph =>
            {
                (Start::At(times::rounded(start.time())), Some(times::rounded(end.time)))
            }
            _ => (start, None),
        };
        let (client, rendered) = oneshot::channel();
        let _ = self.jobs.send(RenderJob { query: query.clone(), start, end, cut, client });
        let reply = rendered.await.map_err(|_| {
            Reply::unavailable("profiles can no longer be made; see recorder's log")
        })?;
        self.recent_profile_ends().push(ProfileEnd { query, mark: end, sent_at: now() });
        Ok(reply)
    }

    /// A mark for the end of a profile, with a listing of the heap if the profile needs one.
    async fn end_of(&self, query: &Query, time: u64) -> Result<Mark, Reply> {
        if !query.has_heap {
            return self.mark_at_or_after(time).await;
        }
        self.window.contents().wants_listing = true;
        self.mark_at_or_after(now()).await
    }

    fn recent_profile_ends(&self) -> RefMut<'_, Vec<ProfileEnd>> {
        let mut profile_ends = self.profile_ends.borrow_mut();
        let now = now();
        profile_ends.retain(|profile_end| now - profile_end.sent_at <= CONTINUATION_NS);
        profile_ends
    }

    fn take_previous_end(&self, query: &Query) -> Option<Mark> {
        let mut profile_ends = self.recent_profile_ends();
        let index = profile_ends.iter().position(|profile_end| profile_end.query == *query)?;
        Some(profile_ends.swap_remove(index).mark)
    }

    async fn mark_at_or_after(&self, time: u64) -> Result<Mark, Reply> {
        let mark = timeout(MARK_TIMEOUT, self.window.mark_at_or_after(time)).await;
        mark.map_err(|_| {
            Reply::unavailable("sampling has stopped or is far behind; see recorder's log")
        })
    }
}
