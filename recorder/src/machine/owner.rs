//! Finds the systemd unit, container and pod that own a cgroup, from the way in which systemd,
//! container runtimes and Kubernetes name cgroups.

use crate::text::printable;

/// The length of a container id as `docker ps` and `crictl ps` show it.
const SHORT_ID_DIGITS: usize = 12;

/// A cgroup owner that lives long enough to be scraped as a target of its own. A systemd scope,
/// such as a login session, does not count.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Service {
    /// A systemd service, by the name of its unit.
    Unit(String),
    Container {
        id: String,
        pod: Option<String>,
    },
}

impl Service {
    /// The innermost container in the path, or else its innermost systemd service.
    pub fn of_cgroup(path: &[u8]) -> Option<Self> {
        let path = printable(path);
        let mut names = path.rsplit('/');
        match names.clone().find_map(container) {
            Some(id) => Some(Self::Container { id, pod: names.find_map(pod) }),
            None => names.find(|name| name.ends_with(".service")).map(|it| Self::Unit(it.into())),
        }
    }

    /// A key that is unique among the machine's services.
    pub fn key(&self) -> &str {
        match self {
            Self::Unit(key) | Self::Container { id: key, .. } => key,
        }
    }

    /// Whether some service could have this key.
    pub fn is_key(text: &str) -> bool {
        text.ends_with(".service") || is_hex(text, 64)
    }

    pub fn short_name(&self) -> String {
        match self {
            Self::Unit(name) => name.strip_suffix(".service").unwrap_or(name).into(),
            Self::Container { id, .. } => format!("container-{}", &id[..SHORT_ID_DIGITS]),
        }
    }

    /// The subset of [`labels`] that identifies this service.
    pub fn labels(&self) -> Vec<(&'static str, String)> {
        match self.clone() {
            Self::Unit(name) => vec![("systemd_unit", name)],
            Self::Container { id, pod } => {
                [("container_id", id)].into_iter().chain(pod.map(|it| ("pod_id", it))).collect()
            }
        }
    }
}

/// The labels that can be derived from a cgroup's path, with their values.
pub fn labels(path: &str) -> impl Iterator<Item = (&'static str, String)> {
    let innermost = |find: fn(&str) -> Option<String>| path.rsplit('/').find_map(find);
    let found = [
        ("systemd_unit", innermost(unit)),
        ("container_id", innermost(container)),
        ("pod_id", innermost(pod)),
    ];
    found.into_iter().filter_map(|(key, value)| Some((key, value?)))
}

fn unit(name: &str) -> Option<String> {
    (name.ends_with(".service") || name.ends_with(".scope")).then(|| name.into())
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The container id in a path component. conmon's cgroup has the id too, but conmon monitors the
/// container from outside.
fn container(name: &str) -> Option<String> {
    let id = name.split(['-', ':', '.']).find(|word| is_hex(word, 64))?;
    (!name.contains("conmon")).then(|| id.into())
}

/// The pod id in a path component. A static pod's id has no dashes, and systemd's names have
/// underscores in place of dashes.
fn pod(name: &str) -> Option<String> {
    name.match_indices("pod").find_map(|(at, word)| {
        let id = name[at + word.len()..].split(['.', ':']).next()?.replace('_', "-");
        (matches!(id.len(), 32 | 36) && is_hex(&id.replace('-', ""), 32)).then_some(id)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str = "0c9d1a2b-3e4f-4a5b-8c6d-7e8f9a0b1c2d";

    /// The labels of a path, as text. In the path and in the result, `ID` and `POD` abbreviate a
    /// container id and a pod id. `P_O_D` is the pod id with underscores.
    fn found(path: &str) -> String {
        let id = "0123456789abcdef".repeat(4);
        let path =
            path.replace("ID", &id).replace("P_O_D", &POD.replace('-', "_")).replace("POD", POD);
        let pairs = Vec::from_iter(labels(&path).map(|(key, value)| format!("{key}={value}")));
        pairs.join(" ").replace(&id, "ID").replace(POD, "POD")
    }

    #[test]
    fn a_container_is_one_service_whatever_runs_in_it_and_a_scope_is_not_a_service() {
        let id = "5a".repeat(32);
        let name = |path: &str| {
            Service::of_cgroup(path.replace("ID", &id).as_bytes()).map(|it| it.short_name())
        };
        assert_eq!(name("/system.slice/nginx.service/workers").unwrap(), "nginx");
        assert_eq!(name("/user@1000.service/app.slice/vte.scope").unwrap(), "user@1000");
        assert_eq!(name("/docker-ID.scope/cron.service").unwrap(), "container-5a5a5a5a5a5a");
        assert_eq!([name("/user.slice/session-3.scope"), name("/")], [None, None]);
    }

    #[test]
    fn each_runtimes_path_gives_its_labels() {
        let cases = [
            ("/", ""),
            ("/system.slice/nginx.service/workers", "systemd_unit=nginx.service"),
            (
                "/user.slice/user@1000.service/app.slice/podcast.service",
                "systemd_unit=podcast.service",
            ),
            ("/docker/ID", "container_id=ID"),
            ("/docker/ID0", ""),
            ("/system.slice/docker-ID.scope", "systemd_unit=docker-ID.scope container_id=ID"),
            ("/machine.slice/libpod-conmon-ID.scope", "systemd_unit=libpod-conmon-ID.scope"),
            ("/kubepods/burstable/podPOD/ID", "container_id=ID pod_id=POD"),
            (
                "/kubepods.slice/kubepods-podP_O_D.slice/cri-containerd-ID.scope",
                "systemd_unit=cri-containerd-ID.scope container_id=ID pod_id=POD",
            ),
            (
                "/containerd.service/kubepods-besteffort-podP_O_D.slice:cri-containerd:ID",
                "systemd_unit=containerd.service container_id=ID pod_id=POD",
            ),
        ];
        for (path, expected) in cases {
            assert_eq!(found(path), expected, "{path}");
        }
    }
}
