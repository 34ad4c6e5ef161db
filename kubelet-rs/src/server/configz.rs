//! `/configz`: the configuration in effect.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use super::state::ServerState;

pub(super) async fn serve(State(state): State<Arc<ServerState>>) -> Json<Value> {
    Json(json!({"kubeletconfig": state.config.configz}))
}
