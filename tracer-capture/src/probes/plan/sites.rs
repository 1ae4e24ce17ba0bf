//! Chooses the instructions that mark a function's entry and exit.
//!
//! A return probe would kill a job whose exception unwinds through it, so exits are ordinary
//! probes. The kernel emulates `push` and relative jumps, and single-steps the rest at four times
//! the price, so sites go on the former wherever that is exact. It emulates calls too, but without
//! their push to a shadow stack, which would crash a job that has one.

use iced_x86::{
    Code, ConditionCode, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory,
    Mnemonic, OpAccess, OpKind, Register,
};
use tracer_common::probe::{Condition, Flags};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub address: u64,
    pub condition: Condition,
    pub emulated: bool,
}

/// What an entry site must leave as the caller passed it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    Nothing,
    /// The first three.
    StackAndArguments,
    StackAndAllArguments,
}

/// A disassembled function.
pub struct Body(Vec<Instruction>);

impl Body {
    /// Decoding stops at the first invalid instruction: nothing after it can be trusted to start
    /// where it seems to.
    pub fn decode(code: &[u8], address: u64) -> Self {
        let decoder = Decoder::with_ip(64, code, address, DecoderOptions::NONE);
        let instructions = decoder.into_iter().take_while(|it| !it.is_invalid());
        Self(instructions.collect())
    }

    pub fn instructions(&self) -> &[Instruction] {
        &self.0
    }

    pub fn calls(&self, address: u64) -> bool {
        self.0
            .iter()
            .any(|it| it.is_call_near() && it.near_branch_target() == address)
    }

    /// A site that fires once for each call, before the function does anything.
    pub fn entry(&self, keep: Keep) -> Option<Site> {
        let mut info = InstructionInfoFactory::new();
        for (index, instruction) in self.0.iter().enumerate() {
            if self.0.iter().any(|it| self.jump_target(it) == Some(index)) {
                // A loop may come back here.
                break;
            }
            if is_emulated(instruction) {
                return Some(site(instruction, Condition::ALWAYS));
            }
            let clobbers = info.info(instruction).used_registers().iter().any(|used| {
                use Register::{R8, R9, RCX, RDI, RDX, RSI, RSP};
                let kept: &[_] = match keep {
                    Keep::Nothing => &[],
                    Keep::StackAndArguments => &[RSP, RDI, RSI, RDX],
                    Keep::StackAndAllArguments => &[RSP, RDI, RSI, RDX, RCX, R8, R9],
                };
                kept.contains(&used.register().full_register()) && used.access() != OpAccess::Read
            });
            let straight = instruction.flow_control() == FlowControl::Next;
            if !straight || clobbers {
                break;
            }
        }
        let first = self.0.first().filter(|it| is_safe_to_step(it))?;
        Some(site(first, Condition::ALWAYS))
    }

    pub fn returns(&self) -> impl Iterator<Item = Site> {
        let returns = self.0.iter().filter(|it| it.code() == Code::Retnq);
        returns.map(|it| site(it, Condition::ALWAYS))
    }

    /// The jump with which a thin wrapper hands over to the real function.
    pub fn handover(&self) -> Option<Site> {
        let mut instructions = self.0.iter();
        let branch = instructions.find(|it| it.flow_control() != FlowControl::Next)?;
        (branch.is_jmp_near() && is_emulated(branch)).then(|| site(branch, Condition::ALWAYS))
    }

    /// Sites of which at least one fires before each return, and none before the work is done.
    ///
    /// The *tail* of a function is every instruction from which only clean-up can follow. Each
    /// way into the tail gets a site. `is_cleanup` tells which call targets do no work.
    pub fn exits(&self, mut is_cleanup: impl FnMut(u64) -> bool) -> Vec<Site> {
        let tail = self.tail(&mut is_cleanup);
        let in_tail = |index: Option<usize>| index.is_some_and(|index| tail[index]);

        let mut sites = Vec::new();
        let mut forks = Vec::new();
        if in_tail(self.index(0)) {
            sites.extend(self.first_site_from(0));
        }
        for (index, instruction) in self.0.iter().enumerate() {
            let [next, target] = self.successors(index);
            if tail[index] || !in_tail(next) && !in_tail(target) {
                continue;
            }
            let arrival = if in_tail(target) { target } else { next };
            if instruction.is_jcc_short_or_near() && is_emulated(instruction) {
                forks.push((instruction, arrival, in_tail(target)));
            } else {
                sites.extend(arrival.and_then(|index| self.first_site_from(index)));
            }
        }
        // A fork that leads to a site that is needed anyway would only fire a second time.
        for (fork, arrival, taken) in forks {
            let later = arrival.and_then(|index| self.first_site_from(index));
            if !later.is_some_and(|later| sites.contains(&later)) {
                let code = fork.condition_code();
                sites.push(site(fork, Condition::when(|it| jumps(code, it) == taken)));
            }
        }
        sites.sort_by_key(|site| site.address);
        sites.dedup();
        sites
    }

    fn tail(&self, is_cleanup: &mut impl FnMut(u64) -> bool) -> Vec<bool> {
        let mut tail: Vec<bool> = self
            .0
            .iter()
            .map(|instruction| match instruction.flow_control() {
                FlowControl::Next | FlowControl::Return => true,
                FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch => {
                    self.jump_target(instruction).is_some()
                }
                FlowControl::Call => {
                    instruction.is_call_near() && is_cleanup(instruction.near_branch_target())
                }
                _ => false,
            })
            .collect();
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for index in (0..tail.len()).rev() {
                if !tail[index] {
                    continue;
                }
                let successors = self.successors(index);
                let returns = self.0[index].flow_control() == FlowControl::Return;
                let runs_off = successors == [None, None] && !returns;
                if runs_off || successors.into_iter().flatten().any(|next| !tail[next]) {
                    (tail[index], changed) = (false, true);
                }
            }
        }
        tail
    }

    /// The first cheap site that control must pass from `index`, or else the return itself.
    /// Jumps are followed, since paths that merge can then share one site.
    fn first_site_from(&self, mut index: usize) -> Option<Site> {
        let mut last_jump = None;
        for _ in 0..self.0.len() {
            let instruction = &self.0[index];
            match instruction.flow_control() {
                FlowControl::UnconditionalBranch => {
                    last_jump = Some(instruction).filter(|it| is_emulated(it));
                    index = self.jump_target(instruction)?;
                }
                FlowControl::Return => {
                    return Some(site(last_jump.unwrap_or(instruction), Condition::ALWAYS));
                }
                _ if is_emulated(instruction) => return Some(site(instruction, Condition::ALWAYS)),
                _ => index = self.index(index + 1)?,
            }
        }
        None
    }

    /// Where control goes by falling through, and by jumping, within the function.
    fn successors(&self, index: usize) -> [Option<usize>; 2] {
        let instruction = &self.0[index];
        let next = match instruction.flow_control() {
            FlowControl::Return
            | FlowControl::UnconditionalBranch
            | FlowControl::IndirectBranch
            | FlowControl::Exception => None,
            _ => self.index(index + 1),
        };
        [next, self.jump_target(instruction)]
    }

    fn index(&self, index: usize) -> Option<usize> {
        (index < self.0.len()).then_some(index)
    }

    fn jump_target(&self, instruction: &Instruction) -> Option<usize> {
        if !instruction.is_jmp_short_or_near() && !instruction.is_jcc_short_or_near() {
            return None;
        }
        let target = instruction.near_branch_target();
        self.0.binary_search_by_key(&target, Instruction::ip).ok()
    }
}

fn site(instruction: &Instruction, condition: Condition) -> Site {
    Site {
        address: instruction.ip(),
        condition,
        emulated: is_emulated(instruction),
    }
}

/// The lengths rule out prefixes, with which the kernel refuses or steps these instructions.
fn is_emulated(instruction: &Instruction) -> bool {
    match instruction.code() {
        Code::Push_r64 => instruction.len() <= 2,
        Code::Jmp_rel8_64 => instruction.len() == 2,
        Code::Jmp_rel32_64 => instruction.len() == 5,
        _ if instruction.is_jcc_short() => instruction.len() == 2,
        _ => instruction.is_jcc_near() && instruction.len() == 6,
    }
}

/// Plain integer instructions, which every kernel runs correctly out of line.
fn is_safe_to_step(instruction: &Instruction) -> bool {
    use Mnemonic::{Add, Cmp, Endbr64, Lea, Mov, Movzx, Nop, Push, Shl, Sub, Test, Xor};
    let plain = [
        Add, Cmp, Endbr64, Lea, Mov, Movzx, Nop, Push, Shl, Sub, Test, Xor,
    ];
    let sets_segment = instruction.op0_kind() == OpKind::Register
        && instruction.op0_register().is_segment_register();
    plain.contains(&instruction.mnemonic())
        && !(instruction.has_lock_prefix() || instruction.has_segment_prefix() || sets_segment)
}

fn jumps(code: ConditionCode, flags: Flags) -> bool {
    let less = flags.sign != flags.overflow;
    match code {
        ConditionCode::None => true,
        ConditionCode::o => flags.overflow,
        ConditionCode::no => !flags.overflow,
        ConditionCode::b => flags.carry,
        ConditionCode::ae => !flags.carry,
        ConditionCode::e => flags.zero,
        ConditionCode::ne => !flags.zero,
        ConditionCode::be => flags.carry || flags.zero,
        ConditionCode::a => !(flags.carry || flags.zero),
        ConditionCode::s => flags.sign,
        ConditionCode::ns => !flags.sign,
        ConditionCode::p => flags.parity,
        ConditionCode::np => !flags.parity,
        ConditionCode::l => less,
        ConditionCode::ge => !less,
        ConditionCode::le => less || flags.zero,
        ConditionCode::g => !(less || flags.zero),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ZERO_FLAG: u64 = 1 << 6;
    const FREE: u64 = 0x100;

    fn exits(code: &[u8]) -> Vec<Site> {
        Body::decode(code, 0).exits(|target| target == FREE)
    }

    fn places(sites: &[Site]) -> Vec<(u64, bool)> {
        sites.iter().map(|it| (it.address, it.emulated)).collect()
    }

    #[test]
    fn entry_passes_over_endbr64_to_the_push() {
        let body = Body::decode(&[0xf3, 0x0f, 0x1e, 0xfa, 0x55, 0x5d, 0xc3], 0);
        let entry = body.entry(Keep::StackAndArguments).unwrap();
        assert_eq!(places(&[entry]), [(4, true)]);
    }

    #[test]
    fn entry_is_stepped_sooner_than_lose_the_stack_pointer() {
        // sub rsp, 8; jmp 0x100
        let body = Body::decode(&[0x48, 0x83, 0xec, 8, 0xe9, 0xf7, 0, 0, 0], 0);
        let entry = |keep| places(&[body.entry(keep).unwrap()]);
        assert_eq!(entry(Keep::StackAndArguments), [(0, false)]);
        assert_eq!(entry(Keep::Nothing), [(4, true)]);
    }

    #[test]
    fn entry_stays_out_of_a_loop() {
        // xor eax, eax; again: dec edi; jne again; ret
        let body = Body::decode(&[0x31, 0xc0, 0xff, 0xcf, 0x75, 0xfc, 0xc3], 0);
        assert_eq!(places(&[body.entry(Keep::Nothing).unwrap()]), [(0, false)]);
    }

    #[test]
    fn fast_and_slow_paths_share_the_branch_before_the_cleanup() {
        let sites = exits(&[
            0x74, 0x0a, // 0: je slow
            0xff, 0xd0, // 2: call rax
            0x74, 0x05, // 4: je done
            0xe8, 0xf5, 0, 0, 0,    // 6: call free
            0xc3, // b: done: ret
            0xe8, 0, 2, 0, 0, // c: slow: call work
            0xeb, 0xf1, // 11: jmp 4
        ]);
        assert_eq!(places(&sites), [(4, true)]);
        assert_eq!(sites[0].condition, Condition::ALWAYS);
    }

    #[test]
    fn a_branch_between_more_work_and_the_return_counts_one_way() {
        // again: call rax; jne again; ret
        let sites = exits(&[0xff, 0xd0, 0x75, 0xfc, 0xc3]);
        assert_eq!(places(&sites), [(2, true)]);
        assert!(sites[0].condition.holds(ZERO_FLAG));
        assert!(!sites[0].condition.holds(0));
    }

    #[test]
    fn the_return_is_stepped_where_nothing_cheaper_follows_the_work() {
        // push rbx; call work; pop rbx; ret
        let sites = exits(&[0x53, 0xe8, 0, 2, 0, 0, 0x5b, 0xc3]);
        assert_eq!(places(&sites), [(7, false)]);
    }

    #[test]
    fn a_tail_call_has_no_exit() {
        assert_eq!(exits(&[0x53, 0x5b, 0xff, 0xe0]), []);
    }

    #[test]
    fn sites_in_any_bytes_lie_on_decoded_instructions() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut found = 0;
        for _ in 0..20_000 {
            let code: Vec<u8> = (0..random.usize(..40)).map(|_| random.u8(..)).collect();
            let body = Body::decode(&code, 0);
            for site in body
                .exits(|_| true)
                .into_iter()
                .chain(body.entry(Keep::Nothing))
            {
                assert!(body.0.iter().any(|it| it.ip() == site.address));
                found += 1;
            }
        }
        assert!(found > 1000);
    }
}
