// What the server sends. This file is for editors and `tsc --checkJs`; browsers never load it.

interface FleetWorker {
  name: string;
  device: string;
  health: string;
  tokens_per_second: number;
  share: number;
  /** What it serves, and how many sequences it is decoding. */
  models?: string[];
  sequences?: number;
}

/** The coordinator that serves the page. */
interface Fleet {
  phase: string;
  update: string;
  round: Round | null;
  /** The unhealthy first, and not all of a huge fleet. */
  workers: FleetWorker[];
  worker_count: number;
  models: string[];
  usage: [string, Usage][];
  /** The joins and losses of decode workers. */
  events: LoggedEvent[];
}

/** How far the rollouts of the step in hand have come, or those of a held-out score. */
interface Round {
  scoring: boolean;
  finished: number;
  rollouts: number;
  tokens: number;
}

interface Usage {
  workers: number;
  running: number;
  waiting: number;
  completed: number;
  failed: number;
  refused: number;
  tokens: number;
}

/** What a run is judged by. */
interface Objective {
  name: string;
  unit: string;
  direction: "minimize" | "maximize";
}

interface Run {
  /** Names it in routes, and gives it its colour. */
  number: number;
  /** Differs for another run, even under the same number and name. */
  id: string;
  name: string;
  phase: string;
  /** Equal for runs whose held-out scores can be ranked. */
  scored_on: string | null;
  settings: [string, string][];
  step: number;
  steps: number;
  tokens: number;
  seconds: number;
  /** Null until the run has started. */
  objective: Objective | null;
  train: number | null;
  valid: number | null;
  tokens_per_second: number | null;
  seconds_left: number | null;
  weights_hash: string | null;
  tuning: Tuning | null;
  workers: FleetWorker[];
  read: number;
  curves_revision: string;
  timeline_revision: string;
  problem: string | null;
}

/** What only a tuning run has. */
interface Tuning {
  base_valid: number | null;
  rollouts_per_second: number | null;
  truncated: number | null;
  /** Of each series, by its key in `metrics.jsonl`. */
  latest: Record<string, number>;
}

interface Series {
  step: number[];
  mean: number[];
}

interface State {
  fleet: Fleet | null;
  runs: Run[];
  runs_left_out: number;
  /** Whether the server is a run's own, and so ends with it. */
  tells_of_end: boolean;
  has_ended: boolean;
}

type Axis = "steps" | "tokens" | "seconds";

interface Points {
  steps_per_point: number;
  x: number[];
  step: number[];
  train: number[];
  lowest: number[];
  highest: number[];
  tokens_per_second: number[];
  valid_x: number[];
  valid: number[];
}

/** A line of `events.jsonl`, or without a step, news of a decode worker. */
type LoggedEvent = { time: number; step?: number; role?: "train" | "decode" } & (
  | { event: "started"; workers: number }
  | { event: "joined"; worker: string; device: string }
  | { event: "left"; worker: string; reason: string }
  | { event: "notice" | "warning"; message: string }
  | { event: "stopped" | "finished" }
);

interface Sample {
  step: number;
  prompt: string;
  text: string;
  truth: string;
}

interface Timeline {
  events: LoggedEvent[];
  samples: Sample[];
}
