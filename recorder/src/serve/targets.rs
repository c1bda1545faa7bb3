//! `/targets`: the services and containers that were sampled recently, in the format of
//! Prometheus's HTTP service discovery. Parca keeps only a target's labels, so each service needs
//! its own target.

use hyper::http::uri::Authority;
use hyper::{Request, header};
use serde_json::{Map, Value, json};

use super::access::Connection;
use super::reply::Reply;
use crate::machine::owner::Service;

/// Prometheus accepts no other content type.
const CONTENT_TYPE: &str = "application/json";

/// The value of the `service` parameter that selects the samples of no listed service.
pub const OTHER: &str = "other";

pub fn reply<B>(request: &Request<B>, connection: Connection, services: &[Service]) -> Reply {
    // Use the address by which the collector reached this page, which may be that of a proxy.
    let host = request.headers().get(header::HOST).map(|host| Authority::try_from(host.as_bytes()));
    let address = match host {
        Some(Ok(authority)) => authority.to_string(),
        _ => connection.server.to_string(),
    };
    let services = services.iter().map(|it| (it.key(), it.short_name(), it.labels()));
    let groups = services.chain([(OTHER, OTHER.into(), Vec::new())]).map(|(key, name, labels)| {
        // Pyroscope groups profiles by `service_name`.
        let own = [("__param_service", key.into()), ("service_name", name)];
        let labels = own.into_iter().chain(labels).map(|(key, value)| (key.into(), value.into()));
        json!({ "targets": [address], "labels": Map::from_iter(labels) })
    });
    Reply::new(CONTENT_TYPE, format!("{:#}\n", Value::from_iter(groups)))
}
