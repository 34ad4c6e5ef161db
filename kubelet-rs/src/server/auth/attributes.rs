//! The right on the Node that a request needs.

use axum::http::Method;

#[derive(Debug, PartialEq)]
pub(super) struct Attributes {
    pub(super) verb: &'static str,
    /// Any one of these will do.
    pub(super) subresources: &'static [&'static str],
}

impl Attributes {
    pub(super) fn of(method: &Method, path: &str, fine_grained: bool) -> Self {
        let area = path.split('/').nth(1).unwrap_or_default();
        let verb = match *method {
            // A WebSocket opens with GET, and the right to read must not be enough to run commands.
            _ if ["exec", "attach", "portForward", "run"].contains(&area) => "create",
            Method::GET | Method::HEAD => "get",
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            _ => "*",
        };
        let subresources: &[_] = match area {
            "stats" => &["stats"],
            "metrics" => &["metrics"],
            "logs" => &["log"],
            "checkpoint" => &["checkpoint"],
            "pods" | "runningpods" if fine_grained => &["pods", "proxy"],
            "healthz" if fine_grained => &["healthz", "proxy"],
            "configz" if fine_grained => &["configz", "proxy"],
            _ => &["proxy"],
        };
        Self { verb, subresources }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_first_segment_earns_a_narrower_right() {
        for path in [
            "/metricsx",
            "//metrics",
            "/",
            "*",
            "/containerLogs/metrics/a/b",
        ] {
            assert_eq!(
                Attributes::of(&Method::GET, path, true).subresources,
                ["proxy"],
                "{path}"
            );
        }
        assert_eq!(
            Attributes::of(&Method::GET, "/pods", true).subresources,
            ["pods", "proxy"]
        );
        assert_eq!(
            Attributes::of(&Method::GET, "/pods", false).subresources,
            ["proxy"]
        );
    }
}
