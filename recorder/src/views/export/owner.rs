//! What a cgroup's path says of whose it is, as systemd, container runtimes and Kubernetes write it.

/// The labels that the path has values for.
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

/// conmon watches a container from outside, under its id.
fn container(name: &str) -> Option<String> {
    let id = name.split(['-', ':', '.']).find(|word| is_hex(word, 64))?;
    (!name.contains("conmon")).then(|| id.into())
}

/// A static pod's id has no dashes, and systemd's names have underscores for them.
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

    /// `ID` and `POD` stand for those, in the path and in the result.
    fn found(path: &str) -> String {
        let id = "0123456789abcdef".repeat(4);
        let path =
            path.replace("ID", &id).replace("P_O_D", &POD.replace('-', "_")).replace("POD", POD);
        let pairs = Vec::from_iter(labels(&path).map(|(key, value)| format!("{key}={value}")));
        pairs.join(" ").replace(&id, "ID").replace(POD, "POD")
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
        cases.into_iter().for_each(|(path, expected)| assert_eq!(found(path), expected, "{path}"));
    }
}
