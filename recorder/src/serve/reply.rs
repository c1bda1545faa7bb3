//! An HTTP reply, and the headers that go with it.

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::{Response, StatusCode};

use crate::text::printable;

pub const TEXT: &str = "text/plain; charset=utf-8";

pub struct Reply {
    pub status: StatusCode,
    pub content_type: &'static str,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn new(content_type: &'static str, body: impl Into<Vec<u8>>) -> Self {
        Self { status: StatusCode::OK, content_type, body: body.into() }
    }

    /// An error reply in plain text. Unprintable characters are escaped, since the message may
    /// quote the request.
    pub fn error(status: StatusCode, message: impl std::fmt::Display) -> Self {
        let text = format!("{message:#}");
        let lines = text.lines().map(|line| format!("{}\n", printable(line.as_bytes())));
        Self { status, ..Self::new(TEXT, lines.collect::<String>()) }
    }

    pub fn bad_request(message: impl std::fmt::Display) -> Self {
        Self::error(StatusCode::BAD_REQUEST, message)
    }

    pub fn unavailable(message: impl std::fmt::Display) -> Self {
        Self::error(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn into_response(self) -> Response<Full<Bytes>> {
        let always = [
            (header::CONTENT_TYPE, self.content_type),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-store"),
        ];
        // pprof prints the body of an error only if it has this header.
        let for_pprof =
            (!self.status.is_success()).then_some((HeaderName::from_static("x-go-pprof"), "1"));
        let of_status = match self.status {
            StatusCode::UNAUTHORIZED => {
                Some((header::WWW_AUTHENTICATE, "Basic realm=\"recorder\""))
            }
            StatusCode::METHOD_NOT_ALLOWED => Some((header::ALLOW, "GET")),
            _ => None,
        };
        let mut response = Response::new(Full::from(self.body));
        *response.status_mut() = self.status;
        let headers = always.into_iter().chain(for_pprof).chain(of_status);
        response
            .headers_mut()
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}
