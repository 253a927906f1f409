// Loads something again and again while the page is visible, one request at a time.

const SLOW_MS = 3000;

export class Poller {
  #hooks;
  #timer;
  #round = 0;

  // `load` gives a promise. `onValue` or `onError` hears how it ended, and `onSlow` that it has not yet.
  // `pauseMs` says, from how long it took, when to load again.
  constructor(hooks) {
    this.#hooks = hooks;
    document.addEventListener("visibilitychange", () => document.hidden || this.now());
  }

  // Starts a round at once. The answer to one that is under way is dropped.
  async now() {
    const { load, pauseMs, onValue, onError, onSlow } = this.#hooks;
    const [round, began] = [++this.#round, performance.now()];
    clearTimeout(this.#timer);
    this.#timer = setTimeout(onSlow, SLOW_MS);
    const report = await load().then((value) => () => onValue(value), (error) => () => onError(error));
    if (round !== this.#round) return;
    clearTimeout(this.#timer);
    if (!document.hidden) this.#timer = setTimeout(() => this.now(), pauseMs(performance.now() - began));
    report();
  }
}
