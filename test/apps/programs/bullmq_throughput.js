// BullMQ: for each line on stdin, adds jobs from 50 concurrent producers, processes
// them with a concurrency of 50, and reports the jobs per second of both phases.
const { Queue, Worker } = require('bullmq');
const { host, port, runProgram, runRounds, runConcurrently } = require('./harness');

const concurrency = 50;

runProgram('bullmq_throughput', async (abort) => {
  const options = { connection: { host, port } };
  const queue = new Queue('mail', options).on('error', abort);
  await queue.waitUntilReady();
  return runRounds(async (milliseconds) => {
    const added = await runConcurrently(concurrency, milliseconds / 2, (n) => queue.add('plain', { n }, { removeOnComplete: 100 }));
    const worker = new Worker('mail', async (job) => job.data.n, { ...options, concurrency, autorun: false }).on('error', abort);
    await worker.waitUntilReady();
    const startTime = performance.now();
    let completedCount = 0;
    worker.run().catch(abort);
    await new Promise((resolve) => worker.on('completed', () => ++completedCount === added.count && resolve()));
    const processedRate = (1000 * completedCount) / (performance.now() - startTime);
    await worker.close();
    return { added: added.rate, processed: processedRate };
  });
});
