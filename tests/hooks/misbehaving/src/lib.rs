//! Averages gradients, with a fault that its options choose.

mod faults;

use gradhook_sdk::*;

hook! {
    Misbehaving,
    struct Options {
        /// What goes wrong; `faults.rs` lists the choices.
        fault: String = "none".into(),
        /// The rank that it strikes. Without this, all of them.
        rank: Option<usize> = None,
        /// The first step that it strikes.
        step: u64 = 0,
        /// configure, begin_step, before_collectives, after_collectives or after_read.
        when: String = "before_collectives".into(),
        /// How often a loop, a flood or a hog repeats. Without this, for ever.
        repeats: u64 = u64::MAX,
        /// Multiplies the mean, to tell the hook's result from the host's.
        gain: f64 = 1.0,
        /// It strikes only the bucket with this parameter. Without this, all of them.
        parameter: Option<usize> = None,
        /// Promises to repeat its calls.
        promises: bool = false,
    }
}

const MOMENTS: [&str; 5] =
    ["configure", "begin_step", "before_collectives", "after_collectives", "after_read"];

struct Misbehaving {
    options: Options,
    from_an_earlier_call: Option<Tensor>,
    is_in_chosen_bucket: bool,
}

impl Hook for Misbehaving {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        ensure(faults::NAMES.contains(&&*options.fault), "fault", "must name a fault")?;
        ensure(MOMENTS.contains(&&*options.when), "when", "must name a moment")?;
        let hook = Self { options, from_an_earlier_call: None, is_in_chosen_bucket: true };
        hook.reach("configure");
        Ok(hook)
    }

    fn claims(&self) -> Claims {
        Claims::default().repeats(self.options.promises)
    }

    fn begin_step(&mut self) {
        self.from_an_earlier_call.get_or_insert_with(|| Tensor::zeros(DType::F32, &[1]));
        if step() == self.options.step {
            calls_change();
        }
        self.reach("begin_step");
    }

    fn reduce(&mut self, bucket: &Bucket) {
        let has = |chosen| bucket.iter().any(|gradient| gradient.index() == chosen);
        self.is_in_chosen_bucket = self.options.parameter.is_none_or(has);
        if self.strikes_with("no_output") {
            return;
        }
        self.reach("before_collectives");
        if self.strikes_with("local_read") {
            bucket[0].output.assign(1.0);
            read([bucket[0].output.sum().eval()]);
        }
        let mut previous = Expr::from(0.0);
        for gradient in bucket {
            gradient.residual();
            gradient.output.assign(gradient.input * self.options.gain / world_size() + previous);
            gradient.output.all_reduce();
            if self.strikes_with("drift") {
                gradient.output.assign(gradient.output + 0.01 * (rank() + 1) as f64);
            }
            if self.strikes_with("late_overflow") {
                gradient.residual().assign(gradient.output * 1e30 * 1e30);
            }
            let chains = self.strikes_with("chained_collectives");
            previous = if chains { gradient.output.sum() * 0.0 } else { 0.0.into() };
        }
        self.reach("after_collectives");
        if self.options.when == "after_read" {
            read([bucket[0].output.sum().eval()]);
            self.reach("after_read");
        }
        if self.options.fault == "model_state" && self.options.rank.is_none() {
            // Each bucket's result depends on the last one's, after its collectives.
            let total = Scope::MODEL.per_rank("shared_by_buckets", DType::F32, &[]).tensor;
            bucket[0].output.assign(bucket[0].output + total);
            total.assign(bucket[0].output.max());
        }
        self.from_an_earlier_call = Some(bucket[0].input);
    }
}

impl Misbehaving {
    fn strikes(&self) -> bool {
        self.is_in_chosen_bucket
            && step() >= self.options.step
            && self.options.rank.is_none_or(|chosen| chosen == rank())
    }

    fn strikes_with(&self, fault: &str) -> bool {
        self.options.fault == fault && self.strikes()
    }

    fn reach(&self, moment: &str) {
        let Options { fault, when, repeats, .. } = &self.options;
        if when != moment {
            return;
        }
        if self.strikes() {
            faults::commit(fault, *repeats, self.from_an_earlier_call);
        } else if fault.starts_with("different_") {
            faults::usual_collective();
        }
    }
}
