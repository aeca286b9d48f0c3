-- Sets KEYS[1] to ARGV[2] if it holds ARGV[1], keeping any expiry.
-- Returns 1 if it did, else 0.
if redis.call('GET', KEYS[1]) ~= ARGV[1] then
  return 0
end
redis.call('SET', KEYS[1], ARGV[2], 'KEEPTTL')
return 1
