-- Admits at most ARGV[1] calls for KEYS[1] in any span of ARGV[2] milliseconds.
-- Returns 1 if this call is admitted, else 0.
local limit, window = tonumber(ARGV[1]), tonumber(ARGV[2])
if not limit or not window or window < 1 or window % 1 ~= 0 then
  return redis.error_reply('ERR give a limit and a window in whole milliseconds')
end
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - window)
local used = redis.call('ZCARD', KEYS[1])
if used >= limit then
  return 0
end
-- The count tells apart calls in the same millisecond.
redis.call('ZADD', KEYS[1], now, now .. ':' .. used)
redis.call('PEXPIRE', KEYS[1], window)
return 1
