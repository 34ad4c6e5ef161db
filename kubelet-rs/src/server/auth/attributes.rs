//! The verb and the Node subresource that a request is authorized for. As upstream's `GetRequestAttributes`.

use axum::http::Method;

#[derive(Debug, PartialEq)]
pub(super) struct Attributes {
    pub(super) verb: &'static str,
    /// Permission for any one of these is enough.
    pub(super) subresources: &'static [&'static str],
}

impl Attributes {
    pub(super) fn of(method: &Method, path: &str, fine_grained: bool) -> Self {
        let first_segment = path.split('/').nth(1).unwrap_or_default();
        let verb = match *method {
            // A WebSocket opens with GET, but `get` permission must not be enough to run commands.
            _ if ["exec", "attach", "portForward", "run"].contains(&first_segment) => "create",
            Method::GET | Method::HEAD => "get",
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            _ => "*",
        };
        let subresources: &[_] = match first_segment {
            "stats" => &["stats"],
            "metrics" => &["metrics"],
            "logs" => &["log"],
            "checkpoint" => &["checkpoint"],
            "statusz" => &["statusz"],
            "flagz" => &["configz"],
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
    fn only_an_exact_first_segment_selects_a_specific_subresource() {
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
