-- The body of a function that returns the key layout of call, whose command name is not in the built-in list. The layout
-- comes from the call context, or else from the node. It returns nothing if the keys cannot be determined.
if string.find(name, '^_?ft%.') then return end
local list = context and string.match(context, '\n([^\n]*)')
local listed = list and (type(call[2]) == 'string' and find_shape(list, name .. '|' .. string.lower(call[2])) or find_shape(list, name))
if listed then return listed end

local is_valid, is_allowed = pcall(redis.acl_check_cmd, 'command', 'getkeys', name, name)
if not (is_valid and is_allowed) then
  return nil, ". The user needs the permission +command|getkeys for it"
end
local function get_keys(arguments) return redis.pcall('command', 'getkeys', unpack(arguments, 1, call.n)) end
local keys = get_keys(call)
if keys.err then
  -- The node rejects such a call without running it.
  local is_rejected = string.find(keys.err, 'Invalid number of arg', 1, true) or string.find(keys.err, 'must be strings', 1, true)
  return is_rejected and {kind = '-'}
end

-- The node returns the keys' values, and another argument can have the same value.
local is_key, candidates, layout = {}, {}, {kind = 'r'}
for _, key in ipairs(keys) do is_key[key] = true end
for at = 2, call.n do
  local text = type(call[at]) == 'number' and string.format('%.17g', call[at]) or call[at]
  if is_key[text] then candidates[#candidates + 1] = at end
end

-- Replaces the candidates from first to last with markers. A marker that the node returns is at a key's index. If a
-- candidate is a key count or keyword, the node finds other keys, and the range is bisected.
local located = {}
local function probe(first, last)
  local arguments, index_of = {unpack(call, 1, call.n)}, {}
  for i = first, last do
    local marker = '\0slotwise:key:' .. i
    arguments[candidates[i]], index_of[marker] = marker, candidates[i] - 1
  end
  local probed = get_keys(arguments)
  local is_same = #probed == #keys
  for i, key in ipairs(probed) do is_same = is_same and (index_of[key] or key == keys[i]) end
  if is_same then
    for i, key in ipairs(probed) do located[i] = located[i] or index_of[key] end
  elseif first < last then
    local middle = math.floor((first + last) / 2)
    probe(first, middle)
    probe(middle + 1, last)
  end
end
probe(1, #candidates)
for i = 1, #keys do
  if not located[i] then return end
  layout[4 * i - 3], layout[4 * i - 2], layout[4 * i - 1], layout[4 * i] = located[i], located[i], 1, 0
end
return layout
