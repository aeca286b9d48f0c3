-- Takes ARGV[1] units from the stock at KEYS[1], or none if there are too few.
-- Returns the units left, or -1 if none were taken.
local quantity = ARGV[1] or ''
if not quantity:find('^[1-9]%d*$') then
  return redis.error_reply('ERR the quantity must be a positive integer')
end
if tonumber(redis.call('GET', KEYS[1]) or 0) < tonumber(quantity) then
  return -1
end
return redis.call('DECRBY', KEYS[1], quantity)
