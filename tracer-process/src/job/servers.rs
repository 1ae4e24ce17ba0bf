//! The part that a process has in vLLM or SGLang, from the title that it gives itself.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerRole {
    /// It takes requests, tokenizes or coordinates, and runs no model.
    FrontEnd,
    /// vLLM's scheduler. It runs the model itself, unless it has workers.
    Engine,
    Worker,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServerTitle {
    pub role: ServerRole,
    /// Its data-parallel rank.
    pub replica: Option<u32>,
}

impl ServerTitle {
    /// Of a command such as `VLLM::Worker_DP1_TP0` or `sglang::scheduler_TP0`.
    pub fn of(command: &str) -> Option<Self> {
        let (server, title) = command.trim_end().split_once("::")?;
        let mut words = title.split('_');
        let role = match (server, words.next()?) {
            ("VLLM", "Worker") | ("sglang", "scheduler") => ServerRole::Worker,
            ("VLLM", "EngineCore") => ServerRole::Engine,
            ("VLLM", "APIServer" | "DPCoordinator") => ServerRole::FrontEnd,
            ("sglang", "detokenizer" | "tokenizer" | "data") => ServerRole::FrontEnd,
            _ => return None,
        };
        // It comes first, so that SGLang's `MOE_DP1` is not taken for it.
        let replica = words
            .next()
            .and_then(|it| it.strip_prefix("DP")?.parse().ok());
        Some(Self { role, replica })
    }
}

#[cfg(test)]
mod tests {
    use super::ServerRole::*;
    use super::*;

    #[test]
    fn a_title_gives_the_role_and_the_replica() {
        for (command, expected) in [
            ("VLLM::Worker", Some((Worker, None))),
            ("VLLM::Worker_DP2_TP1_EP5   ", Some((Worker, Some(2)))),
            ("VLLM::EngineCore_DP1", Some((Engine, Some(1)))),
            ("VLLM::APIServer_3", Some((FrontEnd, None))),
            ("sglang::scheduler_DP1_TP0", Some((Worker, Some(1)))),
            ("sglang::scheduler_MOE_DP1_TP3", Some((Worker, None))),
            ("sglang::data_parallel_controller", Some((FrontEnd, None))),
            ("sglang::tokenizer_worker:77", Some((FrontEnd, None))),
            ("ray::Worker", None),
            ("python run.py --name VLLM::Worker", None),
        ] {
            let found = ServerTitle::of(command).map(|it| (it.role, it.replica));
            assert_eq!(found, expected, "{command}");
        }
    }
}
