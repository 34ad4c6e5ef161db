//! `/flagz` and `/statusz`: a daemon's flags and its status, as text or as objects of `config.k8s.io`.

mod accept;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

use self::accept::{DEPRECATED_VERSION, Format, GROUP};
use crate::features::{Features, Gate, Release};

const FLAGZ: &str = "/flagz";
const STATUSZ: &str = "/statusz";

/// The value of each flag, by its name.
pub type Flags = BTreeMap<String, String>;

/// What a page says, in both its forms.
struct Page {
    kind: &'static str,
    lines: Vec<(String, String)>,
    fields: Value,
}

/// The pages whose gates are on. `component` is upstream's name for the daemon, and `paths` are its server's other paths.
pub fn routes<S: Clone + Send + Sync + 'static>(
    component: &'static str,
    features: Features,
    flags: &Flags,
    paths: &[&'static str],
) -> Router<S> {
    let mut routes = Router::new();
    let mut paths = paths.to_vec();
    if features.enabled(Gate::ComponentFlagz) {
        let page = Arc::new(flagz(flags));
        routes = routes.route(
            FLAGZ,
            get(async move |headers: HeaderMap| page.respond(component, &headers)),
        );
        paths.push(FLAGZ);
    }
    if features.enabled(Gate::ComponentStatusz) {
        paths.sort_unstable();
        let (start_time, start) = (Timestamp::now(), Instant::now());
        let handler = async move |headers: HeaderMap| {
            let uptime = start.elapsed().as_secs();
            statusz(features.release, start_time, uptime, &paths).respond(component, &headers)
        };
        routes = routes.route(STATUSZ, get(handler));
    }
    routes
}

fn flagz(flags: &Flags) -> Page {
    Page {
        kind: "Flagz",
        lines: flags.clone().into_iter().collect(),
        fields: json!({"flags": flags}),
    }
}

fn statusz(release: Release, start_time: Timestamp, uptime_seconds: u64, paths: &[&str]) -> Page {
    let version = release.version();
    let version = version.trim_start_matches('v');
    let minutes = uptime_seconds / 60;
    let uptime = format!(
        "{} hr {:02} min {:02} sec",
        minutes / 60,
        minutes % 60,
        uptime_seconds % 60
    );
    let lines = [
        ("Started", format!("{start_time:.0}")),
        ("Up", uptime),
        ("Binary version", version.to_owned()),
        ("Emulation version", release.to_string()),
        ("Paths", paths.join(" ")),
    ];
    Page {
        kind: "Statusz",
        lines: lines.map(|(name, value)| (name.to_owned(), value)).into(),
        fields: json!({
            "startTime": Time(start_time),
            "uptimeSeconds": uptime_seconds,
            "goVersion": "",
            "binaryVersion": version,
            "emulationVersion": release.to_string(),
            "paths": paths,
        }),
    }
}

impl Page {
    fn respond(&self, component: &str, headers: &HeaderMap) -> Response {
        let accept = headers
            .get(header::ACCEPT)
            .and_then(|value| value.to_str().ok());
        match accept::negotiate(accept.unwrap_or_default(), self.kind) {
            Some(Format::Text) => self.text(component).into_response(),
            Some(Format::Object {
                media_type,
                version,
            }) => self.object(component, media_type, version),
            None => {
                let kind = self.kind;
                let offer = format!(
                    "accept text/plain, or application/json;g={GROUP};v=v1beta1;as={kind}\n"
                );
                (StatusCode::NOT_ACCEPTABLE, offer).into_response()
            }
        }
    }

    fn text(&self, component: &str) -> String {
        let title = self.kind.to_lowercase();
        let mut text = format!(
            "\n{component} {title}\nWarning: this text is for people, and its form may change.\n\n"
        );
        text.extend(
            self.lines
                .iter()
                .map(|(name, value)| format!("{name}: {value}\n")),
        );
        text
    }

    /// JSON is also YAML, so it serves for both media types.
    fn object(&self, component: &str, media_type: &'static str, version: &str) -> Response {
        let mut object = self.fields.clone();
        object["kind"] = self.kind.into();
        object["apiVersion"] = format!("{GROUP}/{version}").into();
        object["metadata"] = json!({"name": component});
        let body = format!("{object:#}\n");
        let mut response = ([(header::CONTENT_TYPE, media_type)], body).into_response();
        if version == DEPRECATED_VERSION {
            let warning =
                HeaderValue::from_static(r#"299 - "v1alpha1 is deprecated: ask for v1beta1""#);
            response.headers_mut().insert(header::WARNING, warning);
        }
        response
    }
}
